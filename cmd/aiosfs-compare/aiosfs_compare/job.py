"""What every workload has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from .shell import MIB


@dataclass(frozen=True)
class Setting:
    """Where a job runs, and for how long."""

    root: Path
    # For what jobs make once and keep, away from the volume.
    stock: Path
    seconds: float
    volume_bytes: int
    # Goes before the command of a job that reads.
    launcher: tuple[Path, ...] = ()
    # What the build job builds.
    project: Path | None = None

    @property
    def data_bytes(self) -> int:
        return self.volume_bytes // 2 // MIB * MIB


@dataclass(frozen=True)
class Outcome:
    operations: float
    seconds: float
    p50_us: float | None = None
    p99_us: float | None = None
    # What the device must have seen, if the run was as cold or as durable as it claims.
    least_read_bytes: int = 0
    least_writes: int = 0
    # Of a writer in the background.
    bulk_mib_per_s: float | None = None


class Job(ABC):
    # Each program that it needs, and the Debian package that has it.
    programs: ClassVar[dict[str, str]] = {}
    is_timed_through_unmount: ClassVar[bool] = False

    @property
    def unit(self) -> str:
        return "ops/s"

    @property
    def dataset(self) -> str | None:
        """Jobs that name the same one share what populate() made, and keep its layout."""
        return None

    def populate(self, setting: Setting) -> None:  # noqa: B027 - most jobs need nothing
        """Runs untimed, on an earlier mount of the same volume."""

    def warm_up(self, setting: Setting) -> None:  # noqa: B027 - most jobs start cold
        """Runs untimed, on the mount that is measured."""

    @abstractmethod
    def run(self, setting: Setting) -> Outcome: ...


def percentiles_us(latencies_ns: Sequence[int]) -> tuple[float, float]:
    ordered = sorted(latencies_ns)
    return ordered[len(ordered) // 2] / 1000, ordered[len(ordered) * 99 // 100] / 1000


def histogram_percentile(buckets: Sequence[tuple[float, int]], fraction: float) -> float:
    """Each bucket is a value and a count, in rising order."""
    left = fraction * sum(count for _, count in buckets)
    for value, count in buckets:
        left -= count
        if left <= 0:
            return value
    return buckets[-1][0]
