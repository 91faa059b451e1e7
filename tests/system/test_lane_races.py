"""Readers on the fast lane, while their file is changed and their mount ends."""

import errno
import os
import signal
from contextlib import contextmanager

import pytest

from harness import calls
from harness.host import AIOSFS_RUN, FSX, MIB, PROGRAMS, SCRIPTS, run, wait_until
from harness.lane import BLOCK, FILE_BYTES, contents
from harness.lane_lab import CLIENT, client, cold_mount, on_each_medium, stalled_reader

WITHOUT_GENERATIONS = ["env", f"LD_PRELOAD={PROGRAMS / 'liblane_without_generations.so'}"]
STALLED_AT = 100 * BLOCK


@pytest.mark.parametrize(
    ("medium", "how", "options"),
    [
        ("device", "direct", ""),
        ("device", "buffered", ""),
        ("device", "direct", "data=journal"),
        ("device", "direct", "writeback_cache,discard"),
        ("image", "direct", ""),
        ("image", "buffered", ""),
    ],
)
def test_readers_race_every_change(lab, medium, how, options):
    """AIOSFS_LANE_ROUNDS=N makes it longer."""
    mount = lab.mount_on(medium, lab.image(16 * MIB, garbage=True), options)
    rounds = os.environ.get("AIOSFS_LANE_ROUNDS", 3)
    run(AIOSFS_RUN, PROGRAMS / "racing_reader", how, rounds, cwd=mount.root)
    assert mount.counters()["lane_reads"] > 100
    assert mount.log() == ""
    lab.verify(mount)


def test_the_race_is_lost_without_the_generation_check(lab):
    mount = lab.mount_on("device", lab.image(16 * MIB, garbage=True))
    command = [*WITHOUT_GENERATIONS, PROGRAMS / "racing_reader", "direct", 20]
    assert "a wrong read" in run(*command, cwd=mount.root, check=False).stderr


@pytest.mark.parametrize("options", ["", "writeback_cache"])
def test_a_reader_beside_fsx(lab, options):
    mount = lab.mount_on("device", lab.image(), options)
    run(*CLIENT, "beside_fsx", FSX, SCRIPTS / "lane_fsx.toml", 3, cwd=mount.root)
    lab.verify(mount)


@contextmanager
def read_in_flight(mount, kind="lone", launcher=(AIOSFS_RUN,)):
    """The client has looked up its block, and is about to read it. Yields the result."""
    result = []
    with stalled_reader(mount, kind, STALLED_AT, launcher) as child:
        yield result
        result += child.communicate(b"\n", timeout=60)[0].decode().split()
        assert child.returncode == 0


def block_with(tag):
    return [f"{tag << 32 | offset:x}" for offset in (STALLED_AT, STALLED_AT + BLOCK - 8)]


def fill(root):
    """Takes every free block, and gives them up again."""
    with calls.opened(root / "filler") as fd:
        with calls.fails_with(errno.ENOSPC):
            while True:
                os.write(fd, contents(9, 0, MIB))
        os.fsync(fd)
    (root / "filler").unlink()


def rewrite_elsewhere(root):
    os.truncate(root / "1", 0)
    calls.fsync_path(root / "1")
    fill(root)
    (root / "2").write_bytes(contents(9, 0, 2 * FILE_BYTES))
    (root / "1").write_bytes(contents(5, 0, FILE_BYTES))


def truncate_and_reuse(root):
    os.truncate(root / "1", BLOCK)
    calls.fsync_path(root / "1")
    fill(root)


def punch_and_reuse(root):
    with calls.opened(root / "1") as fd:
        calls.fallocate(fd, calls.PUNCH_HOLE, 0, FILE_BYTES)
        os.fsync(fd)
    fill(root)


def unlink_and_fill(root):
    (root / "1").unlink()
    fill(root)


@pytest.mark.parametrize(
    ("medium", "kind"), [("device", "lone"), ("image", "lone"), ("image", "threaded")]
)
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (rewrite_elsewhere, block_with(5)),
        (truncate_and_reuse, ["end"]),
        (punch_and_reuse, ["0", "0"]),
        (unlink_and_fill, block_with(1)),
    ],
)
def test_a_change_overtakes_a_read(lab, medium, kind, change, expected):
    mount = cold_mount(lab, medium)
    with read_in_flight(mount, kind) as result:
        change(mount.root)
    assert result == expected
    lab.verify(mount)


def test_an_overtaken_read_is_wrong_without_the_generation_check(lab):
    mount = cold_mount(lab)
    with read_in_flight(mount, launcher=WITHOUT_GENERATIONS) as result:
        truncate_and_reuse(mount.root)
    assert result[0].startswith("90")


@on_each_medium
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_daemons_end_overtakes_a_read(lab, medium, number):
    mount = cold_mount(lab, medium)
    start = int(mount.image.debugfs("bmap 1 100").split()[-1])
    with read_in_flight(mount) as result:
        os.kill(mount.pid, number)
        mount.wait()
        with calls.opened(mount.source) as fd:
            os.pwrite(fd, contents(9, 0, BLOCK), start * BLOCK)
            os.fsync(fd)
    assert getattr(errno, result[0]) in (errno.ENOTCONN, *calls.CUT_SHORT)


@on_each_medium
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_daemon_that_ends_gives_its_clients_an_error(lab, medium, number):
    mount = cold_mount(lab, medium)
    with client(mount, *CLIENT, "for_ever") as child:
        os.kill(mount.pid, number)
        assert child.wait(30) == 0
    assert mount.wait() == (0 if number == signal.SIGTERM else -number)


def test_a_remount_keeps_the_readers_right(lab):
    mount = cold_mount(lab, "image", "ro,opens=always")
    with client(mount, *CLIENT, "for_ever") as child:
        for mode in ("rw", "ro", "rw"):
            run("mount", "-i", "-o", f"remount,{mode}", mount.root)
            if mode == "rw":
                (mount.root / "2").write_bytes(contents(3, 0, FILE_BYTES))
            before = mount.counters()["lane_reads"]
            wait_until(lambda seen=before: mount.counters()["lane_reads"] > seen, "the lane")
        assert child.poll() is None
    lab.verify(mount)
