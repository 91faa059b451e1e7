"""Volumes that allocate clusters of blocks."""

import errno
import os

import pytest

from harness import calls, samples
from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import KIB, MIB, run
from test_formats import assert_round_trip

CLUSTER = 64 * KIB


def clustered(lab, size=64 * MIB):
    return lab.image(size, features="bigalloc", mke2fs=["-C", CLUSTER], garbage=True)


@pytest.mark.parametrize(
    "mke2fs",
    ["-b 1024 -C 4096 -g 1024", "-C 16384 -O ^flex_bg -g 512", "-C 65536 -O meta_bg,^resize_inode"],
)
def test_volumes_pass_back_and_forth(lab, mke2fs):
    image = lab.image(128 * MIB + 12288, features="bigalloc", mke2fs=mke2fs.split(), garbage=True)
    assert_round_trip(lab, image)
    with lab.kernel(image) as root:
        run("rm", "-r", root / "ours")
    image.assert_clean()


def test_a_cluster_is_taken_once_and_freed_with_its_last_block(lab, medium):
    mount = lab.mount_on(medium, clustered(lab))
    with opened(mount.root / "file") as fd:

        def clusters():
            os.fsync(fd)
            return os.fstat(fd).st_blocks * 512 / CLUSTER

        for block in (9, 2, 15, 17):
            os.pwrite(fd, noise(4096), block * 4096)
        assert clusters() == 2
        calls.fallocate(fd, calls.PUNCH_HOLE, 0, 15 * 4096)
        assert clusters() == 2
        calls.fallocate(fd, calls.PUNCH_HOLE, 15 * 4096, 4096)
        assert clusters() == 1
        os.ftruncate(fd, 17 * 4096)
        assert clusters() == 0
    lab.verify(mount)


def test_a_full_disk_still_fills_a_cluster_that_is_there(lab, medium):
    mount = lab.mount_on(medium, clustered(lab))
    (mount.root / "small").write_bytes(b"x")
    samples.fill(mount.root / "large")
    with opened(mount.root / "small") as fd:
        assert os.pwrite(fd, noise(CLUSTER), 0) == CLUSTER
        with fails_with(errno.ENOSPC):
            os.pwrite(fd, b"x", CLUSTER)
    lab.verify(mount)


def test_a_block_that_was_logged_and_punched_is_written_anew(lab):
    mount = lab.mount_on("device", clustered(lab), "commit=600")
    with calls.opened_across_crash(mount.root / "file") as fd:
        os.write(fd, noise(8192))
        os.fsync(fd)
        calls.fallocate(fd, calls.PUNCH_HOLE, 4096, 4096)
        os.pwrite(fd, noise(MIB, 1), 4096)
        os.fsync(fd)
        mount.crash()
    with lab.kernel(mount.source) as root:
        assert_holds(root / "file", noise(8192)[:4096] + noise(MIB, 1))


def test_a_scattered_temporary_file_gets_a_name(lab):
    mke2fs = ["-C", 2048, "-g", 256, "-J", "size=1"]
    mount = lab.mount(lab.image(200 * MIB, block=1024, features="bigalloc", mke2fs=mke2fs))
    with opened(mount.root, os.O_TMPFILE | os.O_RDWR) as fd:
        calls.fallocate(fd, 0, 0, 150 * MIB)
        for number in range(300):
            os.pwrite(fd, noise(1024), number * 3072)
        calls.link_descriptor(fd, mount.root / "file")
    lab.verify(mount)


def test_fstrim_spares_every_cluster_in_use(lab):
    mount = lab.mount(clustered(lab))
    samples.populate(mount.root / "kept")
    before = mount.image.path.stat().st_blocks
    run("fstrim", "-o", 4096, mount.root)
    assert mount.image.path.stat().st_blocks < before
    lab.verify(mount)
