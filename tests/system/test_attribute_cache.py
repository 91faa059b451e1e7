"""The kernel's cache of attributes is never left behind a change."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from harness.calls import EXCHANGE, KEEP_SIZE, fallocate, opened, rename
from harness.host import process_state, run, wait_until

ROUNDS = 5
FACTS = "--format=%h %s %b %y %z"


def preallocate(path):
    with opened(path, os.O_RDWR) as fd:
        fallocate(fd, KEEP_SIZE, 0, 65536)


def append(path):
    with opened(path, os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, b"more")


# For each change: the path that it affects, and how it is made.
CHANGES = {
    "create": (".", lambda at: (at / "new").write_bytes(b"")),
    "mkdir": (".", lambda at: (at / "new").mkdir()),
    "link": (".", lambda at: os.link(at / "file", at / "new")),
    "unlink": (".", lambda at: (at / "file").unlink()),
    "rmdir": (".", lambda at: (at / "folder").rmdir()),
    "rename from": (".", lambda at: (at / "file").rename(at / "folder/new")),
    "rename to": ("folder", lambda at: (at / "file").rename(at / "folder/new")),
    "renamed": ("twin", lambda at: (at / "file").rename(at / "new")),
    "exchanged": ("twin", lambda at: rename(at / "folder", at / "file", EXCHANGE)),
    "unlinked": ("twin", lambda at: (at / "file").unlink()),
    "write": ("file", lambda at: append(at / "file")),
    "setxattr": ("file", lambda at: os.setxattr(at / "file", "user.name", b"value")),
    "fallocate": ("file", lambda at: preallocate(at / "file")),
    "chattr": ("file", lambda at: run("chattr", "+d", at / "file")),
}


@contextmanager
def late_answer(mount, path):
    """Have a stat answered now, but starve its caller, in whom the kernel caches the answer."""
    cpu = {min(os.sched_getaffinity(0))}
    os.kill(mount.pid, signal.SIGSTOP)
    with (
        subprocess.Popen(["stat", "--cached=never", path], stdout=subprocess.DEVNULL) as asker,
        subprocess.Popen(["yes"], stdout=subprocess.DEVNULL) as hog,
    ):
        try:
            try:
                os.sched_setaffinity(hog.pid, cpu)
                wait_until(lambda: process_state(asker.pid) != "R", "stat to block", 20)
                os.sched_setaffinity(asker.pid, cpu)
                os.sched_setscheduler(asker.pid, os.SCHED_IDLE, os.sched_param(0))
            finally:
                os.kill(mount.pid, signal.SIGCONT)
            yield
        finally:
            hog.kill()
    assert asker.returncode == 0


@pytest.mark.parametrize("name", CHANGES)
def test_a_late_answer_does_not_hide_a_change(lab, name):
    affected, change = CHANGES[name]
    mount = lab.mount(lab.image())
    for number in range(ROUNDS):
        folder = mount.root / str(number)
        (folder / "folder").mkdir(parents=True)
        (folder / "file").write_bytes(b"")
        os.link(folder / "file", folder / "twin")
        # Cached now, so that the change asks for no attributes itself.
        run("stat", mount.root, folder, *folder.iterdir())
        time.sleep(0.01)
        with late_answer(mount, folder / affected):
            change(folder)
        cached = run("stat", FACTS, folder / affected).stdout
        assert cached == run("stat", FACTS, "--cached=never", folder / affected).stdout
