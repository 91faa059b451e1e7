"""Extent trees grow, split and shrink at any depth, and the allocator keeps them small."""

import os
import random
from contextlib import ExitStack

import pytest

from harness import samples
from harness.calls import PUNCH_HOLE, assert_holds, fallocate, noise, opened
from harness.host import MIB

# With 1 KiB blocks the inode holds 4 entries and a node 84.
BLOCK = 1024
COUNTS = {0: 4, 1: 100, 2: 1500, 3: 4 * 84 * 84 + 100}


@pytest.mark.parametrize(
    ("depth", "order"),
    [(0, "up"), (1, "up"), (1, "down"), (2, "up"), (2, "down"), (2, "shuffled"), (3, "up")],
)
def test_a_tree_grows(lab, depth, order):
    numbers = list(range(COUNTS[depth]))
    if order == "down":
        numbers.reverse()
    elif order == "shuffled":
        random.Random(1).shuffle(numbers)
    mount = lab.mount(lab.image(block=BLOCK))
    # Each batch is synced, or delayed allocation would put the blocks in order again.
    batch = len(numbers) // 50 + 1
    for start in range(0, len(numbers), batch):
        samples.write_islands(mount.root / "file", BLOCK, numbers[start : start + batch])
    mount.remount()
    assert_holds(mount.root / "file", samples.islands(BLOCK, len(numbers)))
    lab.verify(mount)
    assert mount.source.extent_depth("file") >= depth


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("preload", ["on", "off"])
def test_the_kernels_tree_is_cut_down(lab, depth, preload):
    image = lab.image(block=BLOCK)
    free = image.header()["Free blocks"]
    with lab.kernel(image) as root:
        samples.write_islands(root / "file", BLOCK, range(COUNTS[depth]))
    assert image.extent_depth("file") == depth
    expected = samples.islands(BLOCK, COUNTS[depth])
    size = len(expected)

    mount = lab.mount(image, f"preload={preload}")
    with opened(mount.root / "file") as fd:
        # The first hole changes the keys on the tree's left edge.
        for offset, length in ((0, size // 10), (size // 3 + 5, size // 3)):
            fallocate(fd, PUNCH_HOLE, offset, length)
            expected[offset : offset + length] = bytes(length)
        os.ftruncate(fd, size - size // 7)
        del expected[size - size // 7 :]
    assert_holds(mount.root / "file", expected)
    lab.verify(mount)

    mount = lab.mount(image)
    os.truncate(mount.root / "file", 0)
    lab.verify(mount)
    assert image.header()["Free blocks"] == free


def test_filling_the_holes_of_a_deep_tree(lab):
    mount = lab.mount(lab.image(block=BLOCK))
    samples.write_islands(mount.root / "file", BLOCK, range(COUNTS[2]))
    data = noise(2 * COUNTS[2] * BLOCK)
    with opened(mount.root / "file") as fd:
        os.write(fd, data)
    mount.remount()
    assert_holds(mount.root / "file", data)
    lab.verify(mount)


def test_scattered_writes_split_an_unwritten_extent(lab):
    mount = lab.mount(lab.image(block=BLOCK, garbage=True))
    expected = samples.islands(BLOCK, 500)
    with opened(mount.root / "file") as fd:
        fallocate(fd, 0, 0, len(expected))
    samples.write_islands(mount.root / "file", BLOCK, range(500))
    mount.remount()
    assert_holds(mount.root / "file", expected)
    lab.verify(mount)


def test_runs_longer_than_one_extent(lab):
    """A written extent holds at most 32768 blocks, and an unwritten one 32767."""
    image = lab.image(256 * MIB, block=BLOCK)
    mount = lab.mount(image)
    (mount.root / "written").write_bytes(noise(100 * MIB))
    with opened(mount.root / "unwritten") as fd:
        fallocate(fd, 0, 0, 100 * MIB)
    lab.verify(mount)
    for name in ("written", "unwritten"):
        extents = image.extents(name)
        assert sum(extent.length for extent in extents) == 100 * MIB // BLOCK
        assert {extent.unwritten for extent in extents} == {name == "unwritten"}
        assert len(extents) <= 16


@pytest.mark.parametrize("synced", [False, True], ids=["buffered", "fsynced"])
def test_interleaved_appenders_get_few_extents(lab, synced):
    image = lab.image(256 * MIB)
    mount = lab.mount(image, "cache_size=8M")
    names, appends = ["a", "b", "c", "d"], 256
    with ExitStack() as stack:
        files = [stack.enter_context(opened(mount.root / name)) for name in names]
        for number in range(appends):
            for fd in files:
                os.write(fd, noise(16384, number))
                if synced:
                    os.fsync(fd)
    lab.verify(mount)
    for name in names:
        assert 1 <= len(image.extents(name)) <= 16
