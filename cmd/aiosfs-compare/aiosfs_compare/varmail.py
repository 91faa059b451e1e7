"""A mail server's work, after the description of Filebench's varmail.

Each client is a process, since Python's threads would wait for each other, and has its own share
of the files in one folder.
"""

import os
import random
import signal
import time
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from .job import Job, Outcome, Setting, percentiles_us
from .shell import KIB, STOP_SIGNALS

FILES = 1000
MEAN_MESSAGE_BYTES = 16 * KIB
TEXT = memoryview(bytes(range(256)) * (2 * MEAN_MESSAGE_BYTES // 256))


def message(dice: random.Random) -> memoryview:
    return TEXT[: dice.randint(1, len(TEXT))]


def use(path: str, flags: int, *, reads: bool, appends: memoryview | None) -> None:
    descriptor = os.open(path, flags, 0o600)
    try:
        while reads and len(os.read(descriptor, 64 * KIB)) == 64 * KIB:
            pass
        if appends:
            os.write(descriptor, appends)
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def serve_mail(folder: Path, client: int, clients: int, seconds: float) -> list[int]:
    """Return how long each turn took. A turn has two fsyncs."""
    dice = random.Random(client)
    paths = [f"{folder}/{number}" for number in range(client, FILES, clients)]
    latencies = []
    began = now = time.perf_counter_ns()
    while now - began < seconds * 1e9:
        replaced, answered, read = dice.choices(paths, k=3)
        os.unlink(replaced)
        use(replaced, os.O_WRONLY | os.O_CREAT | os.O_EXCL, reads=False, appends=message(dice))
        use(answered, os.O_RDWR, reads=True, appends=message(dice))
        use(read, os.O_RDONLY, reads=True, appends=None)
        before, now = now, time.perf_counter_ns()
        latencies.append(now - before)
    return latencies


def leave_signals_to_parent() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # The pool ends its processes with this one.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@dataclass(frozen=True)
class Varmail(Job):
    clients: int

    @property
    def unit(self) -> str:
        return "turns/s"

    def populate(self, setting: Setting) -> None:
        (setting.root / "mail").mkdir()
        dice = random.Random(0)
        for number in range(FILES):
            (setting.root / "mail" / str(number)).write_bytes(message(dice))

    def run(self, setting: Setting) -> Outcome:
        tasks = [
            (setting.root / "mail", client, self.clients, setting.seconds)
            for client in range(self.clients)
        ]
        with get_context("fork").Pool(self.clients, leave_signals_to_parent) as pool:
            results = pool.starmap(serve_mail, tasks, chunksize=1)
        latencies = [latency for result in results for latency in result]
        return Outcome(
            len(latencies),
            max(map(sum, results)) / 1e9,
            *percentiles_us(latencies),
            least_writes=2 * len(latencies) // self.clients,
        )
