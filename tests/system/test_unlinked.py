"""Inodes without a name: open-then-unlink and O_TMPFILE."""

import errno
import os
from contextlib import ExitStack

import pytest

from harness.calls import assert_holds, fails_with, link_descriptor, noise, opened, permissions
from harness.host import MIB, wait_until

DATA = noise(2 * MIB)


def free(root):
    status = os.statvfs(root)
    return status.f_bfree, status.f_ffree


def test_an_unlinked_file_lives_until_it_is_closed(root):
    before = free(root)
    with opened(root / "file") as fd:
        os.write(fd, DATA[:MIB])
        (root / "file").unlink()
        os.write(fd, DATA[MIB:])
        os.fsync(fd)
        os.fchmod(fd, 0o600)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        intact = os.pread(fd, len(DATA), 0) == DATA
        assert intact
        assert os.fstat(fd).st_nlink == 0
        assert os.listdir(root) == ["lost+found"]
        assert free(root) < before
    wait_until(lambda: free(root) == before, "the space to come back")


def test_a_removed_directory_that_is_open(root):
    (root / "folder").mkdir()
    with opened(root / "folder", os.O_RDONLY) as fd:
        (root / "folder").rmdir()
        assert os.fstat(fd).st_nlink == 0
        with fails_with(errno.ENOENT):
            os.mkdir("child", dir_fd=fd)


def test_a_tmpfile_vanishes(root):
    before = free(root)
    with opened(root, os.O_TMPFILE | os.O_RDWR) as fd:
        os.write(fd, DATA)
        os.fsync(fd)
        assert os.fstat(fd).st_nlink == 0
        assert os.listdir(root) == ["lost+found"]
    wait_until(lambda: free(root) == before, "the space to come back")


def test_a_tmpfile_can_be_given_a_name(volume, root):
    with opened(root, os.O_TMPFILE | os.O_RDWR, 0o666) as fd:
        os.write(fd, DATA)
        link_descriptor(fd, root / "named")
        assert os.fstat(fd).st_nlink == 1
    volume.remount()
    assert_holds(root / "named", DATA)
    assert permissions(root / "named") == 0o644


@pytest.mark.parametrize("features", ["^orphan_file", "orphan_file"])
def test_many_orphans_closed_out_of_order(lab, features):
    """There are more than this orphan file holds, so the rest go on the list."""
    image = lab.image(block=1024, features=features, mke2fs=["-E", "orphan_file_size=2"])
    mount = lab.mount(image)
    before = free(mount.root)
    with ExitStack() as odd, ExitStack() as even:
        for number in range(700):
            (odd if number % 2 else even).enter_context(opened(mount.root / "file"))
            (mount.root / "file").unlink()
        assert free(mount.root)[1] == before[1] - 700
    wait_until(lambda: free(mount.root) == before, "the inodes to come back")
    lab.verify(mount)
