"""The jobs that fio runs."""

import json
import os
from dataclasses import dataclass
from typing import Any, ClassVar

from .job import Job, Outcome, Setting
from .shell import KIB, MIB, CompareError, run

WARM_BYTES = 64 * MIB
OVERWRITTEN_BYTES = 64 * MIB


def run_fio(setting: Setting, *options: str) -> dict[str, Any]:
    report = setting.stock / "fio.json"
    run(
        *setting.launcher,
        *("fio", "--name=job", "--output-format=json", f"--output={report}", "--thread"),
        # fio takes a colon to part the names of several folders.
        "--directory=" + str(setting.root).replace(":", r"\:"),
        *("--group_reporting", "--randrepeat=0", "--disk_util=0", "--percentile_list=50:99"),
        f"--runtime={round(setting.seconds * 1000)}ms",
        *options,
    )
    text = report.read_text()
    job: dict[str, Any] = json.loads(text[text.index("{") :])["jobs"][0]
    if job["read"]["total_ios"] + job["write"]["total_ios"] == 0:
        raise CompareError("fio did nothing")
    return job


def percentiles_us(latency: dict[str, Any]) -> tuple[float | None, float | None]:
    found = latency.get("percentile")
    return (found["50.000000"] / 1000, found["99.000000"] / 1000) if found else (None, None)


def write_file(setting: Setting, name: str, size: int) -> None:
    chunk = os.urandom(MIB)
    with (setting.root / name).open("wb") as file:
        for _ in range(size // MIB):
            file.write(chunk)


class FioJob(Job):
    programs: ClassVar = {"fio": "fio"}


@dataclass(frozen=True)
class Read(FioJob):
    """Each thread has its own part of one file, and no pass reads a block twice."""

    block_bytes: int = 4 * KIB
    threads: int = 1
    is_sequential: bool = False
    is_warm: bool = False
    engine: str = "psync"
    depth: int = 1
    # More than one go over a part of the file, which starts cold.
    passes: int = 1
    repeated_bytes: int = 32 * MIB

    @property
    def unit(self) -> str:
        return "MiB/s" if self.is_sequential else "ops/s"

    @property
    def dataset(self) -> str:
        return "one large file"

    def populate(self, setting: Setting) -> None:
        write_file(setting, "large", setting.data_bytes)

    def warm_up(self, setting: Setting) -> None:
        if self.is_warm:
            with (setting.root / "large").open("rb") as file:
                file.read(WARM_BYTES)

    def run(self, setting: Setting) -> Outcome:
        share = setting.data_bytes // self.threads // MIB * MIB
        options = [
            *("--filename=large", "--readonly", f"--ioengine={self.engine}", "--invalidate=0"),
            *(f"--bs={self.block_bytes}", f"--iodepth={self.depth}", f"--numjobs={self.threads}"),
            f"--rw={'read' if self.is_sequential else 'randread'}",
            f"--direct={int(self.engine == 'libaio')}",
            "--lat_percentiles=1",
        ]
        if self.is_warm:
            share = min(share, WARM_BYTES)
            options.append("--time_based")
        if self.passes > 1:
            share = min(share, self.repeated_bytes)
            options += [f"--loops={self.passes}", "--runtime=0"]
        read = run_fio(setting, *options, f"--size={share}", f"--offset_increment={share}")["read"]
        return Outcome(
            read["io_bytes"] / MIB if self.is_sequential else read["total_ios"],
            read["total_ios"] / read["iops"],
            *percentiles_us(read["lat_ns"]),
            least_read_bytes=0 if self.is_warm else read["io_bytes"] // self.passes,
        )


@dataclass(frozen=True)
class MixedDirect(Read):
    """As a database works on its file: 70% reads and 30% overwrites, with O_DIRECT."""

    def run(self, setting: Setting) -> Outcome:
        job = run_fio(
            setting,
            *("--filename=large", "--ioengine=libaio", "--direct=1", "--invalidate=0"),
            *("--rw=randrw", "--rwmixread=70", f"--bs={self.block_bytes}", "--lat_percentiles=1"),
            *(f"--iodepth={self.depth}", f"--size={setting.data_bytes}"),
        )
        read, write = job["read"], job["write"]
        count = read["total_ios"] + write["total_ios"]
        return Outcome(
            count,
            count / (read["iops"] + write["iops"]),
            *percentiles_us(read["lat_ns"]),
            least_read_bytes=read["io_bytes"],
            least_writes=write["total_ios"],
        )


@dataclass(frozen=True)
class SyncedWrite(FioJob):
    """Each thread has a file, and syncs it after every write. The latencies are the sync's."""

    call: str = "fsync"
    block_bytes: int = 4 * KIB
    threads: int = 1
    appends: bool = True

    def file_bytes(self, setting: Setting) -> int:
        most = setting.data_bytes if self.appends else min(setting.data_bytes, OVERWRITTEN_BYTES)
        return most // self.threads // MIB * MIB

    def populate(self, setting: Setting) -> None:
        for thread in range(0 if self.appends else self.threads):
            write_file(setting, f"job.{thread}.0", self.file_bytes(setting))

    def run(self, setting: Setting) -> Outcome:
        pattern = ["--rw=write", "--create_on_open=1"]
        if not self.appends:
            pattern = ["--rw=randwrite", "--overwrite=1", "--time_based"]
        job = run_fio(
            setting,
            *("--ioengine=psync", "--fallocate=none", f"--{self.call}=1", *pattern),
            *(f"--bs={self.block_bytes}", f"--numjobs={self.threads}"),
            f"--size={self.file_bytes(setting)}",
        )
        count = job["write"]["total_ios"]
        return Outcome(
            count,
            count / job["write"]["iops"],
            *percentiles_us(job["sync"]["lat_ns"]),
            # Threads may share a commit, and fio does not sync a file's last write.
            least_writes=count // self.threads - 1,
        )
