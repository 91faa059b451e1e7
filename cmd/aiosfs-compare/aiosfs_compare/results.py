"""From samples to the report that the table, the page and the JSON all show.

The names of these fields are JSON keys that scripts rely on: add, never rename.
"""

from dataclasses import dataclass, field
from statistics import median

from .catalogue import Workload
from .devices import Device
from .systems import System

# A mechanism must gain this much, and gain in every round, to be said to gain anything.
LEAST_GAIN = 1.02
# Beyond this, rounds that disagree do not show that it gains nothing either.
DOUBTFUL_CHANGE = 0.05


@dataclass(frozen=True)
class Sample:
    figures: dict[str, float]
    setup: dict[str, object]


@dataclass(frozen=True)
class Ratio:
    """Taken within each round, since machines drift from one to the next."""

    median: float
    least: float
    most: float


@dataclass(frozen=True)
class Row:
    system: str
    kind: str
    # How aiosfs says that it ran: back end, transport and so on.
    setup: dict[str, object]
    rates: list[float]
    # Medians over the rounds.
    figures: dict[str, float]
    ratio: Ratio | None
    # In an ablation, against the row before.
    gain: Ratio | None
    verdict: str | None


@dataclass(frozen=True)
class Result:
    workload: str
    group: str
    title: str
    device: str
    unit: str
    baseline: str
    rows: list[Row]


@dataclass(frozen=True)
class Omission:
    system: str
    reason: str
    is_failure: bool
    workloads: list[str] = field(default_factory=list, compare=False)


@dataclass
class Report:
    command: str
    date: str
    kernel: str
    cpus: int
    cpu_model: str
    memory_mib: int
    versions: dict[str, str]
    rounds: int
    seconds: float
    # Kept busy by other programs, just before the run.
    busy_cpus: float
    cpus_awake: bool = False
    why_cpus_idle: str | None = None
    devices: dict[str, str] = field(default_factory=dict)
    # Timings of an emulated drive are no results, and get no ratios.
    emulated: bool = False
    interrupted: bool = False
    results: list[Result] = field(default_factory=list)
    left_out: list[Omission] = field(default_factory=list)

    def leave_out(self, omission: Omission, workload: str) -> None:
        if omission not in self.left_out:
            self.left_out.append(omission)
        self.left_out[self.left_out.index(omission)].workloads.append(workload)


def ratio_of(ours: list[Sample], theirs: list[Sample]) -> Ratio:
    ratios = [a.figures["rate"] / b.figures["rate"] for a, b in zip(ours, theirs, strict=True)]
    return Ratio(median(ratios), min(ratios), max(ratios))


def verdict_on(gain: Ratio) -> str:
    if gain.median >= LEAST_GAIN and gain.least > 1:
        return f"gains {gain.median - 1:.0%}"
    if gain.median <= 1 / LEAST_GAIN and gain.most < 1:
        return f"loses {1 - gain.median:.0%}"
    if abs(gain.median - 1) >= DOUBTFUL_CHANGE:
        return f"unclear: {gain.median - 1:+.0%}"
    return "gains nothing"


def medians(samples: list[Sample]) -> dict[str, float]:
    keys = [key for key in samples[0].figures if all(key in each.figures for each in samples)]
    return {key: median(sample.figures[key] for sample in samples) for key in keys}


def summarise(workload: Workload, device: Device, samples: dict[System, list[Sample]]) -> Result:
    peers = [system for system in samples if system.kind != "aiosfs"]
    baseline = (peers or list(samples))[0]
    rows = []
    for system, own in samples.items():
        before = workload.systems[workload.systems.index(system) - 1]
        has_ratio = not device.is_emulated and system != baseline
        has_gain = workload.is_ablation and system.label.startswith("+") and before in samples
        gain = ratio_of(own, samples[before]) if has_gain and not device.is_emulated else None
        rows.append(
            Row(
                system.label,
                system.kind,
                own[-1].setup,
                [sample.figures["rate"] for sample in own],
                medians(own),
                ratio_of(own, samples[baseline]) if has_ratio else None,
                gain,
                verdict_on(gain) if gain else None,
            )
        )
    return Result(
        workload.name,
        workload.group,
        workload.title,
        device.name,
        workload.job.unit,
        baseline.label,
        rows,
    )
