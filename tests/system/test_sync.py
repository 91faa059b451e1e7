"""Each way of asking for durability holds when the daemon is killed the moment it returns.

The volumes are on loop devices, since an image keeps its changes without being asked.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.calls import (
    assert_holds,
    fsync_path,
    noise,
    opened,
    opened_across_crash,
    permissions,
)
from harness.host import KIB, wait_until

DATA = noise(300 * KIB + 7)


@pytest.fixture(params=["commit=600", "commit=600,writeback_cache"])
def mount(request, lab):
    return lab.mount(lab.loop(lab.image()), request.param)


@pytest.mark.parametrize(
    ("flag", "sync"),
    [(0, os.fsync), (0, os.fdatasync), (os.O_SYNC, None), (os.O_DSYNC, None)],
    ids=["fsync", "fdatasync", "O_SYNC", "O_DSYNC"],
)
@pytest.mark.parametrize("offset", [0, len(DATA)], ids=["overwrite", "append"])
def test_data(lab, mount, flag, sync, offset):
    (mount.root / "file").write_bytes(bytes(len(DATA)))
    mount.remount()
    with opened_across_crash(mount.root / "file", os.O_WRONLY | flag) as fd:
        os.pwrite(fd, DATA, offset)
        if sync:
            sync(fd)
        mount.crash()
    with lab.kernel(mount.source) as root:
        assert_holds(root / "file", bytes(offset) + DATA)


def test_fsync_keeps_attributes_and_a_new_name(lab, mount):
    with opened_across_crash(mount.root / "file") as fd:
        os.fchmod(fd, 0o604)
        os.setxattr(fd, "user.note", b"kept")
        os.fsync(fd)
        mount.crash()
    with lab.kernel(mount.source) as root:
        assert permissions(root / "file") == 0o604
        assert os.getxattr(root / "file", "user.note") == b"kept"


@pytest.mark.parametrize("sync", [os.fsync, os.fdatasync])
def test_a_directory(lab, mount, sync):
    for name in ("removed", "old"):
        (mount.root / name).touch()
    mount.remount()
    (mount.root / "removed").unlink()
    (mount.root / "old").rename(mount.root / "new")
    (mount.root / "made").mkdir()
    with opened_across_crash(mount.root, os.O_RDONLY) as fd:
        sync(fd)
        mount.crash()
    with lab.kernel(mount.source) as root:
        assert sorted(os.listdir(root)) == ["lost+found", "made", "new"]


def test_replacing_by_rename_never_leaves_an_empty_file(lab):
    mount = lab.mount(lab.loop(lab.image()), "commit=600")
    (mount.root / "file").write_bytes(b"old")
    mount.remount()
    (mount.root / "draft").write_bytes(DATA)
    (mount.root / "draft").rename(mount.root / "file")
    fsync_path(mount.root)
    mount.crash()
    with lab.kernel(mount.source) as root:
        assert_holds(root / "file", DATA)


@pytest.mark.parametrize(("interval", "commits"), [(1, range(2, 9)), (600, range(2))])
def test_a_volume_that_is_never_idle_commits_at_its_interval(lab, interval, commits):
    """On an image, where it takes a long pause to start a commit; one such is allowed for."""
    mount = lab.mount(lab.image(), f"commit={interval}")
    before = mount.counters()["commits"]
    with opened(mount.root / "busy") as fd, ThreadPoolExecutor() as pool:
        count = pool.submit(lambda: time.sleep(3.5) or mount.counters()["commits"])
        while not count.done():
            os.write(fd, b"x")
            time.sleep(0.02)
    assert count.result() - before in commits


@pytest.mark.parametrize("options", ["", ",fsname=plain"], ids=["fuseblk", "plain"])
def test_an_idle_volume_commits_without_being_asked(lab, options):
    mount = lab.mount(lab.loop(lab.image()), f"commit=600{options}")
    before = mount.counters()["commits"]
    (mount.root / "file").write_bytes(DATA)
    wait_until(lambda: mount.counters()["commits"] > before, "a commit")
    time.sleep(0.2)
    mount.crash()
    with lab.kernel(mount.source) as root:
        assert_holds(root / "file", DATA)
