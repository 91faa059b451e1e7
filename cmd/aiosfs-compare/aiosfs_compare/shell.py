"""Running programs so that none outlives us, and none is hit by our Ctrl-C before its turn."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
TIMEOUT_S = 600
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}

Word = str | Path | int


running: set["Process"] = set()
interrupted = threading.Event()


class CompareError(Exception):
    """A step failed, or a measurement is not what it claims to be."""


class UnavailableError(CompareError):
    """This machine cannot do it, which is no fault of a filesystem."""


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise UnavailableError(f"{program} is missing; install {package}")


def heeded_signals() -> list[int]:
    """Not those that nohup and the like have set to be ignored."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


def kill_all() -> None:
    """All at once, since a program that waits for a hung daemon cannot die before it."""
    for process in list(running):
        process.kill()


def interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    if not interrupted.is_set():
        interrupted.set()
        kill_all()
        raise KeyboardInterrupt


def catch_signals() -> None:
    for number in heeded_signals():
        signal.signal(number, interrupt_once)


@contextmanager
def watchdog() -> Iterator[None]:
    """On a thread, since a call that waits for a FUSE daemon takes no signal."""
    timer = threading.Timer(TIMEOUT_S, kill_all)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until something is fully made, or fully undone."""
    pending: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: pending.append(number))
        for number in heeded_signals()
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if pending:
            signal.raise_signal(pending[0])


class Process:
    """A program in a process group of its own, whose output is kept."""

    def __init__(self, *command: Word) -> None:
        self.name = Path(str(command[0])).name
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - stop() closes it
        self.child = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        running.add(self)

    def output(self) -> str:
        descriptor = self.log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def last_words(self) -> str:
        lines = self.output().strip().splitlines()
        return " ".join(lines[-2:]) or f"exit code {self.child.returncode}"

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.child.poll() is not None and not condition():
                raise CompareError(f"{self.name} failed: {self.last_words()}")
            time.sleep(0.002)

    def finish(self) -> str:
        if self.child.wait() != 0:
            raise CompareError(f"{self.name} failed: {self.last_words()}")
        return self.output()

    def kill(self) -> None:
        if self.child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.child.wait()
        self.log.close()
        running.discard(self)


@contextmanager
def started(*command: Word) -> Iterator[Process]:
    process = None
    try:
        with uninterrupted():
            process = Process(*command)
        yield process
    finally:
        if process:
            with uninterrupted():
                process.stop()


def run(*command: Word) -> str:
    with started(*command) as process:
        return process.finish().strip()
