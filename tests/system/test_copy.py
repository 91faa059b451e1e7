"""copy_file_range is done inside the daemon, and keeps holes."""

import errno
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import calls
from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import KIB, MIB, run


def copy_all(source, target, length, source_offset=0, target_offset=0):
    done = 0
    while count := os.copy_file_range(
        source, target, length - done, source_offset + done, target_offset + done
    ):
        done += count
    return done


def write_sparse(fd, dice, size):
    os.ftruncate(fd, size)
    for _ in range(6):
        os.pwrite(fd, dice.randbytes(dice.randrange(1, 30 * KIB)), dice.randrange(size))


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_RDWR], ids=["write-only", "read-write"])
def test_any_range_is_copied_as_read_and_write_would(root, flags):
    dice = random.Random(flags)
    with opened(root / "source") as source, opened(root / "target", flags | os.O_CREAT) as target:
        for _ in range(60):
            for fd in (source, target):
                os.ftruncate(fd, 0)
                write_sparse(fd, dice, dice.randrange(1, 300 * KIB))
            contents, expected = ((root / name).read_bytes() for name in ("source", "target"))
            unit = dice.choice([1, 4 * KIB])
            start, to, length = (dice.randrange(300 * KIB // unit) * unit for _ in range(3))
            piece = contents[start : start + length]
            assert copy_all(source, target, length, start, to) == len(piece)
            if piece:
                expected = expected[:to].ljust(to, b"\0") + piece + expected[to + len(piece) :]
            assert_holds(root / "target", expected)


@pytest.mark.parametrize("old", [b"", noise(8 * MIB)], ids=["new", "overwritten"])
def test_holes_stay_holes(root, old):
    (root / "target").write_bytes(old)
    with opened(root / "source") as source, opened(root / "target", os.O_WRONLY) as target:
        os.pwrite(source, noise(8 * KIB), MIB)
        os.ftruncate(source, 1 << 30)
        assert copy_all(source, target, 2 << 30) == 1 << 30
        status = os.fstat(target)
        assert (status.st_size, status.st_blocks * 512) == (1 << 30, 8 * KIB)
    with opened(root / "target") as fd:
        assert os.pread(fd, 8 * MIB, 0) == (bytes(MIB) + noise(8 * KIB)).ljust(8 * MIB, b"\0")
        os.ftruncate(fd, 0)
    (root / "source").unlink()


def test_a_hole_over_a_hole_moves_the_time(root):
    with opened(root / "source") as source, opened(root / "target") as target:
        for fd in (source, target):
            os.ftruncate(fd, MIB)
        os.utime(target, (1, 1))
        assert copy_all(source, target, 64 * KIB) == 64 * KIB
        assert os.fstat(target).st_mtime > 1


def test_within_one_file_and_from_mapped_stores(root):
    with opened(root / "file") as fd:
        os.ftruncate(fd, 3 * MIB)
        with mmap.mmap(fd, 0) as mapping:
            mapping[MIB : 3 * MIB] = noise(2 * MIB)
            assert copy_all(fd, fd, 3 * MIB, 0, 3 * MIB) == 3 * MIB
    assert_holds(root / "file", 2 * (bytes(MIB) + noise(2 * MIB)))


def test_a_store_beside_the_copied_range_stays(root):
    (root / "source").write_bytes(b"copied")
    with opened(root / "source") as source, opened(root / "target") as target:
        os.ftruncate(target, 8 * KIB)
        with mmap.mmap(target, 0) as mapping:
            mapping[:6] = b"stored"
            assert copy_all(source, target, 6, 0, 6) == 6
            assert mapping[:12] == b"storedcopied"


def test_a_full_volume_ends_a_copy_with_what_fitted(root):
    contents = noise(os.statvfs(root).f_bfree * os.statvfs(root).f_frsize * 2 // 3)
    (root / "source").write_bytes(contents)
    with opened(root / "source") as source, opened(root / "target") as target:
        done = 0
        with fails_with(errno.ENOSPC):
            while count := os.copy_file_range(source, target, len(contents)):
                done += count
    assert done > MIB
    assert_holds(root / "target", contents[:done])


def test_an_immutable_target_is_refused(root):
    (root / "source").write_bytes(b"new")
    with opened(root / "source") as source, opened(root / "target") as target:
        run("chattr", "+i", root / "target")
        with fails_with(errno.EPERM):
            os.copy_file_range(source, target, 3)
        run("chattr", "-i", root / "target")


@pytest.mark.parametrize("features", ["inline_data", "^extent,^64bit"])
def test_inline_and_indirect_files(lab, features):
    mount = lab.mount(lab.image(features=features))
    for name, contents in (("small", b"small"), ("holed", bytes(MIB) + noise(MIB))):
        with opened(mount.root / name) as fd:
            os.write(fd, contents)
            if name == "holed":
                calls.fallocate(fd, calls.PUNCH_HOLE, 0, MIB)
            with opened(mount.root / f"{name}-copy") as target:
                os.write(target, b"old")
                assert copy_all(fd, target, 4 * MIB) == len(contents)
        assert_holds(mount.root / f"{name}-copy", contents)
    lab.verify(mount)


def test_a_source_that_shrinks_meanwhile_gives_no_zeros_for_its_data(lab):
    root = lab.mount_on("device", lab.image()).root
    expected = (noise(4 * KIB) + bytes(4 * KIB)) * 1500
    with opened(root / "source") as source, ThreadPoolExecutor() as pool:
        for offset in range(0, len(expected), 8 * KIB):
            os.pwrite(source, noise(4 * KIB), offset)
        with opened(root / "target", os.O_WRONLY | os.O_CREAT) as target:
            free = os.statvfs(root).f_bfree
            copying = pool.submit(os.copy_file_range, source, target, len(expected))
            while os.statvfs(root).f_bfree > free - 10 and not copying.done():
                pass
            os.ftruncate(source, 0)
            assert_holds(root / "target", expected[: copying.result()])
