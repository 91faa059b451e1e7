"""Reading, writing, mapping and truncating."""

import errno
import mmap
import os
import random

import pytest

from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import GIB, KIB, MIB


def test_sizes_around_every_boundary(volume, root, block):
    edges = (1, block, 4096, 128 * KIB, MIB)
    sizes = {edge + step for edge in edges for step in (-1, 0, 1)}
    for size in sizes:
        (root / str(size)).write_bytes(noise(size, size))
    volume.remount()
    for size in sizes:
        assert_holds(root / str(size), noise(size, size))


def test_unaligned_overwrites_of_cold_data(volume, root):
    expected = bytearray(noise(MIB))
    (root / "file").write_bytes(expected)
    volume.remount()
    dice = random.Random(1)
    with opened(root / "file", os.O_WRONLY) as fd:
        for _ in range(40):
            offset, data = dice.randrange(MIB - 9000), dice.randbytes(dice.randrange(1, 9000))
            os.pwrite(fd, data, offset)
            expected[offset : offset + len(data)] = data
    volume.remount()
    assert_holds(root / "file", expected)


def test_reads_at_and_past_the_end(root):
    with opened(root / "file") as fd:
        os.write(fd, b"0123456789")
        assert os.pread(fd, 100, 7) == b"789"
        assert os.pread(fd, 100, 10) == b""
        assert os.pread(fd, 100, GIB) == b""


def test_appends_through_two_descriptors(root):
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    with opened(root / "file", flags) as first, opened(root / "file", flags) as second:
        for _ in range(500):
            os.write(first, b"first ")
            os.write(second, b"second ")
    assert_holds(root / "file", b"first second " * 500)


def test_o_trunc_leaves_only_the_new_bytes(volume, root):
    (root / "file").write_bytes(noise(100_000))
    volume.remount()
    (root / "file").write_bytes(b"x")
    assert_holds(root / "file", b"x")


@pytest.mark.parametrize("grow", ["truncate", "write"])
@pytest.mark.parametrize("cold", [False, True], ids=["cached", "cold"])
def test_growing_after_a_truncation_shows_zeros(volume, root, grow, cold):
    (root / "file").write_bytes(b"\xff" * 50_000)
    if cold:
        volume.remount()
    with opened(root / "file") as fd:
        os.ftruncate(fd, 4500)
        if grow == "truncate":
            os.ftruncate(fd, 60_000)
        else:
            os.pwrite(fd, b"\0", 59_999)
    volume.remount()
    assert_holds(root / "file", b"\xff" * 4500 + bytes(55_500))


def test_a_partly_written_block_is_zero_elsewhere(volume, root):
    with opened(root / "file") as fd:
        os.ftruncate(fd, 20_000)
        os.pwrite(fd, b"island", 10_000)
    volume.remount()
    assert_holds(root / "file", bytes(10_000) + b"island" + bytes(9994))


def test_a_sparse_file_takes_no_space_for_its_holes(volume, root):
    offsets = (0, 4 * GIB - 2, 900 * GIB)
    with opened(root / "file") as fd:
        for offset in offsets:
            os.pwrite(fd, b"mark", offset)
    volume.remount()
    with opened(root / "file") as fd:
        assert os.fstat(fd).st_size == offsets[-1] + 4
        assert 0 < os.fstat(fd).st_blocks * 512 <= 32 * KIB
        assert [os.pread(fd, 4, offset) for offset in offsets] == [b"mark"] * 3
        assert os.pread(fd, 100, 2 * GIB) == bytes(100)


def test_the_largest_file(root, block):
    limit = (2**32 - 1) * block
    with opened(root / "file") as fd:
        assert os.pwrite(fd, b"z", limit - 1) == 1
        with fails_with(errno.EFBIG):
            os.pwrite(fd, b"z", limit + block)
        with fails_with(errno.EFBIG):
            os.ftruncate(fd, limit + block)


@pytest.mark.parametrize("cold", [False, True], ids=["delayed", "allocated"])
def test_seek_hole_and_seek_data(volume, root, cold):
    with opened(root / "file") as fd:
        os.pwrite(fd, noise(64 * KIB), MIB)
        os.pwrite(fd, noise(64 * KIB), 3 * MIB)
        os.ftruncate(fd, 4 * MIB)
    if cold:
        volume.remount()
    with opened(root / "file") as fd:
        assert os.lseek(fd, 0, os.SEEK_HOLE) == 0
        assert os.lseek(fd, 0, os.SEEK_DATA) == MIB
        assert os.lseek(fd, MIB + 5, os.SEEK_DATA) == MIB + 5
        assert os.lseek(fd, MIB, os.SEEK_HOLE) == MIB + 64 * KIB
        assert os.lseek(fd, 2 * MIB, os.SEEK_DATA) == 3 * MIB
        with fails_with(errno.ENXIO):
            os.lseek(fd, 3 * MIB + 64 * KIB, os.SEEK_DATA)
        with fails_with(errno.ENXIO):
            os.lseek(fd, 4 * MIB, os.SEEK_HOLE)
        os.ftruncate(fd, 3 * MIB + 10)
        assert os.lseek(fd, 3 * MIB, os.SEEK_HOLE) == 3 * MIB + 10


def test_a_shared_mapping_and_write_see_each_other(volume, root):
    expected = bytearray(300 * KIB + 100)
    expected[5000:5005] = b"write"
    expected[200_000:] = noise(len(expected) - 200_000)
    with opened(root / "file") as fd:
        os.ftruncate(fd, len(expected))
        with mmap.mmap(fd, 0) as mapping:
            os.pwrite(fd, b"write", 5000)
            assert mapping[5000:5005] == b"write"
            mapping[200_000:] = expected[200_000:]
            assert os.pread(fd, 10, 200_000) == expected[200_000:200_010]
    volume.remount()
    assert_holds(root / "file", expected)


def test_a_private_mapping_changes_nothing(volume, root):
    (root / "file").write_bytes(b"original")
    with opened(root / "file") as fd, mmap.mmap(fd, 0, access=mmap.ACCESS_COPY) as mapping:
        mapping[:] = b"scribble"
    volume.remount()
    assert_holds(root / "file", b"original")


def test_direct_and_buffered_io_see_each_other(volume, root):
    old, new = noise(2 * MIB, 1), noise(2 * MIB, 2)
    with (
        opened(root / "file") as buffered,
        opened(root / "file", os.O_RDWR | os.O_DIRECT) as direct,
        mmap.mmap(-1, 2 * MIB) as aligned,
    ):
        os.write(buffered, old)
        assert os.preadv(direct, [aligned], 0) == 2 * MIB
        same = aligned[:] == old
        assert same
        aligned[:] = new
        assert os.pwrite(direct, aligned, MIB) == 2 * MIB
    assert_holds(root / "file", old[:MIB] + new)
    volume.remount()
    assert_holds(root / "file", old[:MIB] + new)


def test_copy_file_range_and_sendfile(root):
    data = noise(200_000)
    (root / "source").write_bytes(data)
    with opened(root / "source") as source, opened(root / "copy") as copy:
        assert os.sendfile(copy, source, 0, 70_001) == 70_001
        assert os.copy_file_range(source, copy, MIB, 70_001) == len(data) - 70_001
    assert_holds(root / "copy", data)


def test_a_partial_write_shows_nothing_of_a_block_past_the_end(lab):
    image = lab.image()
    with lab.kernel(image) as root:
        (root / "file").write_bytes(b"S" * 8192)
    image.debugfs("sif file size 4096", write=True)
    mount = lab.mount(image)
    with opened(mount.root / "file") as fd:
        os.pwrite(fd, b"x", 4106)
    mount.remount()
    assert (mount.root / "file").read_bytes()[4096:] == bytes(10) + b"x"
    mount.unmount()
