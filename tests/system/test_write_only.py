"""Writes through a write-only descriptor pass the kernel's cache by, and leave it true."""

import itertools
import mmap
import os
import struct

import pytest

from harness import calls
from harness.calls import as_user, assert_holds, noise, opened
from harness.host import KIB, MIB, NOBODY, PROGRAMS, run

WRITE_ONLY = os.O_WRONLY | os.O_CREAT


def test_cached_and_mapped_pages_follow_a_write(root):
    expected = bytearray(noise(64 * KIB))
    path = root / "file"
    path.write_bytes(expected)
    with opened(path, os.O_WRONLY) as writer, opened(path) as fd, mmap.mmap(fd, 0) as mapping:
        for turn, offset in enumerate(range(100, 60 * KIB, 3001)):
            mapping[offset - 50 : offset + 9] = expected[offset - 50 : offset + 9] = noise(59, turn)
            os.pwrite(writer, noise(2000, turn), offset)
            expected[offset : offset + 2000] = noise(2000, turn)
            assert mapping[:] == os.pread(fd, MIB, 0) == expected
    assert_holds(path, expected)


def test_a_write_and_a_store_to_one_page_both_stay(root):
    run(PROGRAMS / "neighbouring_stores", root / "file", 2)


def test_stores_stay_after_the_page_was_written_whole(root):
    """The page is back in the kernel's cache without having been read."""
    page = mmap.PAGESIZE
    with opened(root / "file", WRITE_ONLY) as writer, opened(root / "file") as fd:
        os.write(writer, noise(page, 1))
        os.write(fd, noise(page, 2))
        with mmap.mmap(fd, 0) as mapping:
            mapping[:] = noise(page, 3)
        with opened(root / "file", os.O_RDONLY | os.O_DIRECT) as direct:
            assert calls.read_aligned(direct, page, 0) == noise(page, 3)


@pytest.mark.parametrize("how", ["write", "copy"])
def test_a_write_takes_privileges_away(root, how):
    capability = struct.pack("<5I", 0x02000000, 1 << 13, 0, 0, 0)
    path = root / "program"
    path.write_bytes(b"old")
    (root / "source").write_bytes(b"new")
    path.chmod(0o6777)
    os.setxattr(path, "security.capability", capability)
    with as_user(NOBODY), opened(path, os.O_WRONLY) as fd, opened(root / "source", 0) as source:
        assert (os.write(fd, b"new") if how == "write" else os.copy_file_range(source, fd, 3)) == 3
    assert (calls.permissions(path), os.listxattr(path)) == (0o777, [])


@pytest.mark.parametrize(
    ("how", "why"),
    [
        *itertools.product(["write", "copy"], ["O_SYNC", "O_DSYNC", "mount", "remount", "chattr"]),
        ("write", "RWF_DSYNC"),
    ],
)
def test_a_synchronous_write_survives_a_kill(lab, how, why):
    mount = lab.mount_on("device", lab.image(), "commit=600" + ",sync" * (why == "mount"))
    if why == "remount":
        run("mount", "-i", "-o", "remount,sync", mount.root)
    (mount.root / "source").write_bytes(noise(5000))
    flags = WRITE_ONLY | {"O_DSYNC": os.O_DSYNC, "O_SYNC": os.O_SYNC}.get(why, 0)
    with calls.opened_across_crash(mount.root / "file", flags) as fd:
        if why == "chattr":
            run("chattr", "+S", mount.root / "file")
        if how == "copy":
            with opened(mount.root / "source") as source:
                os.copy_file_range(source, fd, MIB)
        else:
            os.pwritev(fd, [noise(5000)], 0, os.RWF_DSYNC * (why == "RWF_DSYNC"))
        mount.crash()
    with lab.kernel(mount.image.copy("crashed")) as stored:
        assert_holds(stored / "file", noise(5000))
