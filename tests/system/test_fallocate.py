"""fallocate's four modes."""

import errno
import itertools
import os

import pytest

from harness.calls import (
    KEEP_SIZE,
    PUNCH_HOLE,
    ZERO_RANGE,
    assert_holds,
    fails_with,
    fallocate,
    noise,
    opened,
)
from harness.host import GIB, KIB, MIB


def bytes_used(path):
    return path.stat().st_blocks * 512


def test_allocating_keeps_data_and_shows_no_stale_bytes(volume, root):
    with opened(root / "file") as fd:
        os.pwrite(fd, b"kept", 100_000)
        fallocate(fd, 0, 0, 2 * MIB + 1)
        os.pwrite(fd, b"later", MIB + 100)
    volume.remount()
    expected = bytearray(2 * MIB + 1)
    expected[100_000:100_004] = b"kept"
    expected[MIB + 100 : MIB + 105] = b"later"
    assert_holds(root / "file", expected)
    assert bytes_used(root / "file") > 2 * MIB


def test_keep_size_reserves_past_the_end_until_truncated(volume, root):
    with opened(root / "file") as fd:
        fallocate(fd, KEEP_SIZE, 0, MIB)
        assert os.fstat(fd).st_size == 0
        os.write(fd, b"head")
    volume.remount()
    assert_holds(root / "file", b"head")
    assert MIB <= bytes_used(root / "file") < MIB + 16 * KIB
    os.truncate(root / "file", 0)
    assert bytes_used(root / "file") == 0


@pytest.mark.parametrize("mode", [PUNCH_HOLE, ZERO_RANGE], ids=["punch", "zero"])
@pytest.mark.parametrize("cold", [False, True], ids=["delayed", "allocated"])
def test_a_range_becomes_zeros(volume, root, mode, cold):
    expected = bytearray(noise(MIB + 100))
    (root / "file").write_bytes(expected)
    if cold:
        volume.remount()
    with opened(root / "file") as fd:
        for offset, length in (
            (10, 20),
            (4090, 12),
            (8192, 4096),
            (100_001, 512 * KIB),
            (MIB, 100),
        ):
            fallocate(fd, mode, offset, length)
            expected[offset : offset + length] = bytes(length)
    assert_holds(root / "file", expected)
    volume.remount()
    assert_holds(root / "file", expected)
    assert (bytes_used(root / "file") < 600 * KIB) == (mode == PUNCH_HOLE)


@pytest.mark.parametrize(
    "mode",
    [0, KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE, ZERO_RANGE | KEEP_SIZE],
    ids=["allocate", "allocate-keep", "punch", "zero", "zero-keep"],
)
@pytest.mark.parametrize("synced", [False, True], ids=["delayed", "allocated"])
def test_every_range_around_a_partial_last_block(volume, root, block, mode, synced):
    size = 2 * block + 120
    edges = [block - 7, 2 * block, size - 50, size, size + 50, 3 * block, 4 * block + 9]
    files = {}
    for start, end in itertools.combinations(edges, 2):
        path = root / f"{start}-{end}"
        expected = files[path] = bytearray(b"x" * size).ljust(5 * block, b"\0")
        if mode & ~KEEP_SIZE:
            expected[start:end] = bytes(end - start)
        with opened(path) as fd:
            os.write(fd, b"x" * size)
            if synced:
                os.fsync(fd)
            fallocate(fd, mode, start, end - start)
            assert os.fstat(fd).st_size == (size if mode & KEEP_SIZE else max(size, end))
            os.ftruncate(fd, len(expected))
        assert_holds(path, expected)
    volume.remount()
    for path, expected in files.items():
        assert_holds(path, expected)


def test_only_zero_range_without_keep_size_grows_the_file(root):
    with opened(root / "file") as fd:
        os.write(fd, b"\xff" * 5000)
        fallocate(fd, PUNCH_HOLE, 4500, MIB)
        fallocate(fd, ZERO_RANGE | KEEP_SIZE, 4000, 100_000)
        assert os.fstat(fd).st_size == 5000
        fallocate(fd, ZERO_RANGE, 3000, 7000)
    assert_holds(root / "file", b"\xff" * 3000 + bytes(7000))


def test_more_than_the_volume_holds(root):
    with opened(root / "file") as fd, fails_with(errno.ENOSPC):
        fallocate(fd, 0, 0, GIB)


def test_zeroing_more_than_the_volume_holds_changes_no_byte(volume, root):
    """The kernel keeps its cached pages after a failure, so they must still be true."""
    with opened(root / "file") as fd:
        os.write(fd, noise(MIB))
        with fails_with(errno.ENOSPC):
            fallocate(fd, ZERO_RANGE, 100, GIB)
    assert_holds(root / "file", noise(MIB))
    volume.remount()
    assert_holds(root / "file", noise(MIB))
