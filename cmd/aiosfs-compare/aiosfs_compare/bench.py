"""Takes the measurements on one device: in turns, each on a new mount."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from .catalogue import Workload
from .devices import Device, Traffic
from .job import Job, Outcome, Setting
from .results import Sample
from .shell import CompareError, interrupted, require, run, watchdog
from .systems import AIOSFS, EXT4, Mount, System, check_available, mounted

SETUP_KEYS = ("backend", "transport", "poll", "commit_mode", "data", "workers", "fixed_buffers")
# Requests are merged, and readahead may have fetched a little before the count began.
EVIDENCE_SHARE = 0.9
LOAD_SAMPLE_S = 0.3


def busy_seconds() -> float:
    """Of the whole machine, so that daemons and kernel threads count alike."""
    with open("/proc/stat") as file:
        user, nice, system, _, _, interrupts, soft_interrupts = file.readline().split()[1:8]
    ticks = sum(map(int, (user, nice, system, interrupts, soft_interrupts)))
    return ticks / os.sysconf("SC_CLK_TCK")


def busy_cpus() -> float:
    before = busy_seconds()
    time.sleep(LOAD_SAMPLE_S)
    return (busy_seconds() - before) / LOAD_SAMPLE_S


def check_evidence(outcome: Outcome, traffic: Traffic) -> None:
    if traffic.read_bytes < EVIDENCE_SHARE * outcome.least_read_bytes:
        raise CompareError(
            f"it was not cold: {traffic.read_bytes} of {outcome.least_read_bytes} bytes came "
            "from the device"
        )
    if traffic.writes < EVIDENCE_SHARE * outcome.least_writes:
        raise CompareError(
            f"it was not durable: {outcome.least_writes} syncs made {traffic.writes} device writes"
        )


@dataclass
class Trial:
    """What became of one workload."""

    samples: dict[System, list[Sample]] = field(default_factory=dict)
    problems: dict[System, CompareError] = field(default_factory=dict)


@dataclass
class Bench:
    device: Device
    setting: Setting
    programs: Path
    aiosfs_options: str
    # What the volume holds, if later measurements may use it as it is.
    contents: tuple[str, str] | None = None

    @contextmanager
    def mounted(self, system: System) -> Iterator[Mount]:
        mount = Mount(system, self.device, self.setting.root, self.programs)
        with mounted(mount, self.aiosfs_options):
            yield mount

    def prepare_volume(self, job: Job, system: System) -> None:
        """One filesystem lays out the files for all, so that all meet the same layout."""
        if job.dataset and self.contents == (job.dataset, system.features):
            return
        self.contents = None
        self.device.format(system.features)
        if type(job).populate is not Job.populate:
            with self.mounted(AIOSFS if self.device.why_no_kernel_mount else EXT4) as mount:
                job.populate(self.setting)
                mount.unmount()
        self.contents = (job.dataset, system.features) if job.dataset else None

    def measure(self, job: Job, system: System) -> Sample:
        self.prepare_volume(job, system)
        contents, self.contents = self.contents, None
        with self.mounted(system) as mount:
            job.warm_up(self.setting)
            first_stats = mount.stats()
            before, busy_before = mount.traffic(first_stats), busy_seconds()
            launcher = (self.programs / "aiosfs-run",) if system.takes_lane else ()
            outcome = job.run(replace(self.setting, launcher=launcher))
            ended, busy_after = time.perf_counter(), busy_seconds()
            stats, memory_kib = mount.stats(), mount.peak_memory_kib()
            after = mount.traffic(stats)
            mount.unmount()
            if job.is_timed_through_unmount:
                outcome = replace(outcome, seconds=outcome.seconds + time.perf_counter() - ended)
                busy_after = busy_seconds()
        self.contents = contents
        traffic = after.since(before) if after and before else None
        if traffic:
            check_evidence(outcome, traffic)
        count = outcome.operations
        figures = {
            "rate": count / outcome.seconds,
            "p50_us": outcome.p50_us,
            "p99_us": outcome.p99_us,
            "bulk_mib_per_s": outcome.bulk_mib_per_s,
            "cpu_us_per_op": (busy_after - busy_before) * 1e6 / count,
            "daemon_memory_mib": memory_kib and memory_kib / 1024,
        }
        if traffic and not job.is_timed_through_unmount:
            figures |= {f"{key}_per_op": n / count for key, n in traffic._asdict().items()}
        if stats:
            requests = stats["counters"]["fuse_requests"] - first_stats["counters"]["fuse_requests"]
            figures["requests_per_op"] = requests / count
            if outcome.least_writes:
                figures["checkpoints"] = stats["counters"]["checkpoints"]
            kind = "fsync_submit" if outcome.least_writes else "read_submit"
            if system.takes_lane:
                figures["lane_reads_per_op"] = stats["counters"]["lane_reads"] / count
            else:
                figures["submit_us"] = stats["latency"][kind]["p50_us"] or None
        return Sample(
            {key: value for key, value in figures.items() if value is not None},
            {key: stats[key] for key in SETUP_KEYS if key in stats},
        )

    def take_turn(self, job: Job, system: System, is_last: bool) -> Sample:
        check_available(system, self.device)
        for program, package in job.programs.items():
            require(program, package)
        try:
            with watchdog():
                sample = self.measure(job, system)
        except OSError as error:
            raise CompareError(str(error)) from error
        if is_last and system.kind == "aiosfs":
            run("e2fsck", "-fn", self.device.path)
        return sample

    def try_workload(self, workload: Workload, rounds: int, step: Callable[[str], None]) -> Trial:
        """The first round only warms the machine. Each round starts with another system."""
        trial = Trial({system: [] for system in workload.systems})
        for number in range(rounds + 1):
            first = number % len(workload.systems)
            for system in workload.systems[first:] + workload.systems[:first]:
                step(f"{workload.name} on {self.device.name}: {system.label}")
                if system in trial.problems:
                    continue
                try:
                    sample = self.take_turn(workload.job, system, number == rounds)
                except CompareError as error:
                    if interrupted.is_set():
                        raise KeyboardInterrupt from error
                    trial.problems[system] = error
                    del trial.samples[system]
                    continue
                if number > 0:
                    trial.samples[system].append(sample)
        return trial
