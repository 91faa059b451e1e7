"""The report in words and columns, for the terminal and for the page."""

import textwrap

from .results import Report, Result, Row
from .shell import KIB

EMULATED = "EMULATED DRIVE: this run tests the path. Its timings are not results."
NO_JOURNAL = "fuse2fs writes no journal, so its syncs promise less than the others'."
FAST_LANE = "In the fast lane's rows the program runs under aiosfs-run, and may bypass FUSE."
NOTABLE_LOAD = 0.3
COLUMNS = {
    "p50 µs": "p50_us",
    "p99 µs": "p99_us",
    "CPU µs/op": "cpu_us_per_op",
    "requests/op": "requests_per_op",
    "daemon MiB": "daemon_memory_mib",
}


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def ratio_text(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.095 else f"{ratio:.3f}"


def heading(result: Result) -> str:
    rounds = f", {len(result.rows[0].rates)} rounds" if is_study(result) else ""
    return f"{result.title}, on {result.device}{rounds}"


def is_study(result: Result) -> bool:
    return result.group == "ablation"


def has_figure(result: Result, key: str) -> bool:
    return any(key in row.figures for row in result.rows)


def extra_cells(result: Result, row: Row) -> dict[str, str]:
    """By title: what only some kinds of result show."""
    figures = row.figures
    if is_study(result):
        return {"to submit µs": figure(figures.get("submit_us")), "this step": row.verdict or ""}
    if has_figure(result, "bulk_mib_per_s"):
        return {"bulk MiB/s": figure(figures.get("bulk_mib_per_s"))}
    if has_figure(result, "lane_reads_per_op"):
        return {"lane reads/op": figure(figures.get("lane_reads_per_op"))}
    if not has_figure(result, "checkpoints"):
        return {}
    if "writes_per_op" not in figures:
        return {"writes/flushes/KiB": ""}
    sent = (
        figures["writes_per_op"],
        figures["flushes_per_op"],
        figures["written_bytes_per_op"] / KIB,
    )
    return {"writes/flushes/KiB": "{:.1f} / {:.1f} / {:3.0f}".format(*sent)}


def cells(result: Result, row: Row) -> list[str]:
    ratio = row.ratio
    rate = row.figures["rate"]
    return [
        row.system,
        figure(rate),
        f"±{(max(row.rates) - min(row.rates)) / 2 / rate:.0%}",
        f"{ratio_text(ratio.median)}x" if ratio else "",
        f"{ratio_text(ratio.least)}-{ratio_text(ratio.most)}" if ratio else "",
        *(figure(row.figures.get(key)) for key in COLUMNS.values()),
        *extra_cells(result, row).values(),
    ]


def grid(result: Result) -> list[list[str]]:
    titles = ["", result.unit, "spread", f"vs {result.baseline}", "range", *COLUMNS]
    titles += extra_cells(result, result.rows[0])
    return [titles, *(cells(result, row) for row in result.rows)]


def setups(report: Report, device: str) -> list[str]:
    pairs = {
        f"back end {row.setup['backend']}, transport {row.setup['transport']}": None
        for result in report.results
        for row in result.rows
        if result.device == device and row.setup
    }
    return list(pairs)


def conditions(report: Report) -> list[str]:
    lines = [
        f"Linux {report.kernel}; {report.cpus} CPUs, {report.cpu_model}; {report.memory_mib} MiB",
        "CPUs held awake" if report.cpus_awake else f"CPUs left idle ({report.why_cpus_idle})",
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        f"{report.command}: medians of {report.rounds} rounds after a discarded one, {report.date}",
    ]
    for name, description in report.devices.items():
        lines.append(
            f"{name}: {description}. aiosfs: {'; '.join(setups(report, name)) or 'not run'}"
        )
    return lines


def caveats(report: Report) -> list[str]:
    lines = []
    if report.busy_cpus >= NOTABLE_LOAD:
        lines.append(f"Other programs kept {report.busy_cpus:.1f} CPUs busy, which skews all this.")
    if any(row.kind == "fuse2fs" for result in report.results for row in result.rows):
        lines.append(NO_JOURNAL)
    if any(has_figure(result, "lane_reads_per_op") for result in report.results):
        lines.append(FAST_LANE)
    for omission in report.left_out:
        names = list(dict.fromkeys(omission.workloads))
        where = ", ".join(names) if len(names) <= 4 else f"{len(names)} workloads"
        what = "FAILED" if omission.is_failure else "Left out"
        lines.append(f"{what}: {omission.system} in {where}: {omission.reason}")
    if report.interrupted:
        lines.append("Interrupted: later workloads did not run.")
    return lines


def as_text(report: Report) -> str:
    banner = [EMULATED, ""] if report.emulated else []
    lines = [*banner, *conditions(report)]
    grids = [grid(result) for result in report.results]
    widths: dict[int, int] = {}
    for line in (line for each in grids for line in each):
        for column, cell in enumerate(line):
            widths[column] = max(widths.get(column, 0), len(cell))
    for result, rows in zip(report.results, grids, strict=True):
        lines += ["", heading(result) + " (emulated)" * report.emulated]
        for label, *rest in rows:
            padded = (cell.rjust(widths[column]) for column, cell in enumerate(rest, 1))
            lines.append("  ".join(["", label.ljust(widths[0]), *padded]).rstrip())
    lines.append("")
    lines += (textwrap.fill(line, 100, subsequent_indent="  ") for line in caveats(report))
    return "\n".join(lines)
