"""The report as one HTML page that loads nothing."""

from html import escape

from .chart import ratio_chart
from .results import Report, Result
from .table import EMULATED, caveats, conditions, grid, heading

GROUPS_FROM = 16
STYLE = """
body { font: 15px/1.45 sans-serif; color: #1f2328; background: #fff; max-width: 920px;
       margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d1d9e0 }
h3 { font-size: 1em; margin: 1.2em 0 .2em }
svg { max-width: 100%; height: auto }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px; white-space: nowrap;
        font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: 2px 8px; border-bottom: 1px solid #eaeef2 }
th { font-weight: normal; color: #59636e }
tr > :first-child { text-align: left; width: 11em }
.aiosfs { background: #eef6fc }
.warning { background: #fff1e5; border: 1px solid #bc4c00; padding: .6em; font-weight: 600 }
"""


def tags(name: str, contents: list[str]) -> str:
    return "".join(f"<{name}>{escape(content)}</{name}>" for content in contents)


def table(result: Result) -> str:
    titles, *lines = grid(result)
    rows = "\n".join(
        f'<tr class="{row.kind}">{tags("td", line)}</tr>'
        for row, line in zip(result.rows, lines, strict=True)
    )
    return (
        f"<h3>{escape(heading(result))}</h3>\n"
        f"<div><table><tr>{tags('th', titles)}</tr>\n{rows}</table></div>"
    )


def sections(results: list[Result]) -> dict[str, list[Result]]:
    """A short run is one chart; a long one has a chart for each group and device."""
    found: dict[str, list[Result]] = {}
    for result in results:
        title = f"{result.group}, on {result.device}" if len(results) >= GROUPS_FROM else "Results"
        found.setdefault(title, []).append(result)
    return found


def as_html(report: Report) -> str:
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>aiosfs-compare, {escape(report.date)}</title>\n<style>{STYLE}</style>",
        "<h1>aiosfs beside kernel ext4 and fuse2fs</h1>",
        f'<p class="warning">{EMULATED}</p>' if report.emulated else "",
    ]
    grouped = sections(report.results)
    for title, results in grouped.items():
        parts += [f"<h2>{escape(title)}</h2>" * (len(grouped) > 1), ratio_chart(results)]
    parts += ["<h2>Conditions</h2>", f"<ul>{tags('li', conditions(report) + caveats(report))}</ul>"]
    for title, results in grouped.items():
        parts += [f"<h2>{escape(title)}</h2>", *map(table, results)]
    return "\n".join([*parts, "</html>\n"])
