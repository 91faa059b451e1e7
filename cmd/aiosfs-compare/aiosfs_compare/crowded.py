"""Small fsyncs beside a program that streams to the same volume."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .job import Job, Outcome, Setting, percentiles_us
from .shell import KIB, MIB, started

BULK_FILE_BYTES = 256 * MIB
# A process, since Python's threads would wait for each other. It prints a dot for each MiB.
BULK_WRITER = """
import os, sys
path, mebibytes, chunk = sys.argv[1], int(sys.argv[2]), os.urandom(1 << 20)
while True:
    with open(path, "wb", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(chunk)
            print(end=".", flush=True)
        os.fsync(file.fileno())
    os.unlink(path)
"""


def append_and_sync(path: Path, setting: Setting) -> list[int]:
    block = os.urandom(4 * KIB)
    latencies: list[int] = []
    with path.open("wb", buffering=0) as file:
        began = now = time.perf_counter_ns()
        while now - began < setting.seconds * 1e9 and file.tell() < setting.data_bytes // 2:
            file.write(block)
            os.fsync(file.fileno())
            before, now = now, time.perf_counter_ns()
            latencies.append(now - before)
    return latencies


@dataclass(frozen=True)
class SyncBesideBulk(Job):
    """The bulk writer syncs each file as it ends, so that every system sends it to the device."""

    def run(self, setting: Setting) -> Outcome:
        mebibytes = min(BULK_FILE_BYTES, setting.data_bytes // 2) // MIB
        with started(sys.executable, "-c", BULK_WRITER, setting.root / "bulk", mebibytes) as writer:
            writer.wait_until(lambda: "." in writer.output())
            before = writer.output().count(".")
            latencies = append_and_sync(setting.root / "small", setting)
            if writer.child.poll() is not None:
                writer.finish()
            written = writer.output().count(".") - before
        seconds = sum(latencies) / 1e9
        return Outcome(
            len(latencies),
            seconds,
            *percentiles_us(latencies),
            least_writes=len(latencies),
            bulk_mib_per_s=written / seconds,
        )
