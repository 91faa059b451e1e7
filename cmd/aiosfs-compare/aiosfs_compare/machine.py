"""Keeping the rest of the machine out of the measurements."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .shell import run

CLONE_NEWNS = 0x20000
WAKE_LATENCY_LIMIT = "/dev/cpu_dma_latency"


def enter_own_mount_namespace() -> None:
    """Another program's new namespace would copy our mounts, and keep their devices busy.

    Only root may, and only before any thread has started.
    """
    if ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0:
        # As a slave, ours does not hold on to what others unmount either.
        run("mount", "--make-rslave", "/")


@contextmanager
def cpus_held_awake() -> Iterator[str | None]:
    """Yield None, or why they cannot be. Else a ratio follows how slowly an idle CPU wakes."""
    with ExitStack() as stack:
        try:
            # The limit holds for as long as the file is open. "r+" never creates it.
            limit = stack.enter_context(open(WAKE_LATENCY_LIMIT, "r+b", buffering=0))
            limit.write(bytes(4))
            obstacle = None
        except OSError as error:
            obstacle = f"{WAKE_LATENCY_LIMIT}: {error.strerror}"
        yield obstacle
