"""e2fsck 1.47.0 rejects some sound trees that reach past a file's end. We build none of those."""

import errno
import os
import random

import pytest

from harness.calls import (
    KEEP_SIZE,
    PUNCH_HOLE,
    ZERO_RANGE,
    fails_with,
    fallocate,
    link_descriptor,
    noise,
    opened,
)
from harness.host import AIOSCTL, MIB, run

# With 1 KiB blocks the inode holds 4 entries and a node 84.
BLOCK = 1024


def preallocate_islands(fd, first, count):
    """Every other block, so that each is an extent."""
    for number in range(count):
        fallocate(fd, KEEP_SIZE, (first + 2 * number) * BLOCK, BLOCK)


def tree_blocks(image, name):
    data_blocks = sum(extent.length for extent in image.extents(name))
    return int(image.inode_field(name, "Blockcount")) * 512 // BLOCK - data_blocks


@pytest.mark.parametrize(("count", "depth"), [(400, 2), (8000, 2), (22_000, 3)])
def test_a_deep_tree_past_the_end_at_any_size(lab, count, depth):
    image = lab.image(128 * MIB, block=BLOCK)
    mount = lab.mount_on("device", image)
    with opened(mount.root / "file") as fd:
        os.write(fd, noise(5 * BLOCK))
        preallocate_islands(fd, 6, count)
    lab.verify(mount)
    assert image.extent_depth("file") == depth
    assert tree_blocks(image, "file") <= count // 80 + 6
    # Linux must be able to go on with the tree, too.
    for blocks in (count // 2, count, 2 * count - 100, 2 * count + 100):
        with lab.kernel(image) as root, opened(root / "file") as fd:
            os.pwrite(fd, b"x", blocks * BLOCK)
        image.assert_clean()


def test_a_hole_that_leaves_the_last_leaf_past_the_end(lab):
    image = lab.image(block=BLOCK)
    mount = lab.mount(image)
    with opened(mount.root / "file") as fd:
        for number in range(450):
            os.pwrite(fd, b"x", 2 * number * BLOCK)
        preallocate_islands(fd, 1000, 10)
        fallocate(fd, PUNCH_HOLE, 800 * BLOCK, 100 * BLOCK)
    lab.verify(mount)
    assert image.extent_depth("file") == 2


def test_preallocating_until_the_volume_is_full(lab):
    mount = lab.mount_on("device", lab.image(4 * MIB, block=BLOCK))
    with opened(mount.root, os.O_TMPFILE | os.O_RDWR) as fd:
        os.write(fd, noise(5 * BLOCK))
        with fails_with(errno.ENOSPC):
            preallocate_islands(fd, 6, 5000)
        link_descriptor(fd, mount.root / "file")
    lab.verify(mount)
    assert mount.image.extent_depth("file") == 2


def test_changing_the_kernels_rejected_tree_mends_it(lab):
    image = lab.image(block=BLOCK)
    with lab.kernel(image) as root, opened(root / "file") as fd:
        os.write(fd, noise(5 * BLOCK))
        preallocate_islands(fd, 6, 1000)
    mount = lab.mount(image)
    with opened(mount.root / "file") as fd:
        os.pwrite(fd, b"x", 6 * BLOCK)
    lab.verify(mount)


def random_step(rng, fds):
    size = os.fstat(fds[0]).st_size
    near_end = max(0, size // BLOCK + rng.randrange(-300, 600))
    lblk = rng.choice([near_end, rng.randrange(4000)])
    length = rng.randrange(1, 300 * BLOCK)
    count = rng.randrange(400)
    kind = rng.choices(["islands", "writes", "punch", "zero", "truncate"], [8, 3, 3, 1, 1])[0]
    for fd in fds:
        if kind == "islands":
            preallocate_islands(fd, lblk + count, count)
        elif kind == "writes":
            for number in range(count // 8):
                os.pwrite(fd, noise(BLOCK, number), (lblk // 2 + 3 * number) * BLOCK)
        elif kind == "truncate":
            os.ftruncate(fd, lblk * BLOCK + count)
        elif kind == "punch":
            fallocate(fd, PUNCH_HOLE, lblk * BLOCK, length)
        else:
            fallocate(fd, ZERO_RANGE | KEEP_SIZE, lblk * BLOCK, length)


@pytest.mark.parametrize("seed", range(40 if os.environ.get("AIOSFS_FULL_SIZE") else 2))
def test_random_changes(lab, seed):
    rng = random.Random(seed)
    image = lab.image(block=BLOCK)
    mount = lab.mount_on(["device", "image"][seed % 2], image)
    depths = set()
    with (
        lab.kernel(lab.image(block=BLOCK)) as root,
        opened(root / "file") as theirs,
        opened(mount.root / "file") as ours,
    ):
        for _ in range(50):
            random_step(rng, [theirs, ours])
            run(AIOSCTL, "sync", mount.root)
            run("e2fsck", "-fn", image)
            depths.add(image.extent_depth("file"))
        assert (mount.root / "file").read_bytes() == (root / "file").read_bytes()
    assert 2 in depths
    lab.verify(mount)
