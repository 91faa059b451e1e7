"""statfs, delayed allocation, and running out of blocks or inodes."""

import errno
import os

import pytest

from harness import samples
from harness.calls import (
    PUNCH_HOLE,
    as_user,
    assert_holds,
    fails_with,
    fallocate,
    noise,
    opened,
)
from harness.host import KIB, MIB, NOBODY, wait_until


def free_bytes(root):
    status = os.statvfs(root)
    return status.f_bfree * status.f_frsize


@pytest.mark.parametrize("block_size", [1024, 4096])
def test_statfs_agrees_with_the_kernel(lab, block_size):
    image = lab.image(block=block_size)
    with lab.kernel(image) as root:
        samples.populate(root)
    with lab.kernel(image, "ro") as root:
        theirs = os.statvfs(root)
    mount = lab.mount(image)
    ours = os.statvfs(mount.root)
    for field in ("f_frsize", "f_blocks", "f_bfree", "f_files", "f_ffree", "f_namemax"):
        assert getattr(ours, field) == getattr(theirs, field), field
    # Each side holds back its own reserve for tree blocks.
    assert ours.f_bavail == pytest.approx(theirs.f_bavail, abs=theirs.f_blocks * 0.03)
    assert ours.f_bavail < ours.f_bfree
    mount.unmount()


def test_delayed_data_is_accounted_for_at_once(root):
    before = free_bytes(root)
    (root / "file").write_bytes(noise(4 * MIB))
    assert before - free_bytes(root) >= 4 * MIB
    assert (root / "file").stat().st_blocks * 512 >= 4 * MIB
    (root / "file").unlink()
    wait_until(lambda: free_bytes(root) == before, "the space to come back")


def test_enospc_reaches_the_writer_and_nothing_accepted_is_lost(volume, root):
    room = free_bytes(root)
    accepted = samples.fill(root / "file")
    assert len(accepted) > 0.9 * room
    volume.remount()
    assert_holds(root / "file", accepted)


def test_enospc_counts_the_tree_blocks_of_scattered_writes(lab, medium):
    mount = lab.mount_on(medium, lab.image(8 * MIB, block=1024))
    written = 0
    with opened(mount.root / "file") as fd:
        with fails_with(errno.ENOSPC):
            while written < 8192:
                os.pwrite(fd, noise(1024, written), 2 * written * 1024)
                written += 1
        os.fsync(fd)
    assert written > 3000
    mount.remount()
    assert_holds(mount.root / "file", samples.islands(1024, written))
    lab.verify(mount)


def test_freed_space_can_be_used_again_at_once(root):
    first = len(samples.fill(root / "file"))
    for _ in range(2):
        os.truncate(root / "file", 0)
        assert len(samples.fill(root / "file")) > first - 256 * KIB


def test_a_full_volume_still_overwrites_converts_and_punches(volume, root):
    expected = bytearray(MIB)
    with opened(root / "reserved") as fd:
        fallocate(fd, 0, 0, MIB)
        (root / "plain").write_bytes(bytes(MIB))
        samples.fill(root / "filler")
        samples.fill(root / "crumbs", 512)
        for offset in range(0, MIB, 64 * KIB):
            expected[offset : offset + 4096] = noise(4096, offset)
            os.pwrite(fd, expected[offset : offset + 4096], offset)
        os.fsync(fd)
    with opened(root / "plain") as fd:
        os.write(fd, expected)
        for offset in range(8192, MIB, 64 * KIB):
            fallocate(fd, PUNCH_HOLE, offset, 4096)
    volume.remount()
    assert_holds(root / "reserved", expected)
    assert_holds(root / "plain", expected)


def test_operations_that_fail_on_a_full_volume_leave_nothing_behind(root):
    (root / "folder").mkdir()
    samples.fill(root / "filler")
    makers = {
        "d": os.mkdir,
        "s": lambda path: os.symlink("t" * 200, path),
        "l": lambda path: os.link(root / "filler", path),
    }
    made = []
    for prefix, make in makers.items():
        with fails_with(errno.ENOSPC):
            for name in samples.long_names(5000):
                make(root / "folder" / (prefix + name))
                made.append(prefix + name)
    assert sorted(os.listdir(root / "folder")) == sorted(made)


def test_the_reserved_blocks_are_for_root(lab):
    mount = lab.mount(lab.image(32 * MIB, mke2fs=["-m", 25]), "kernel")
    mount.root.chmod(0o777)
    with as_user(NOBODY):
        samples.fill(mount.root / "user")
    assert len(samples.fill(mount.root / "root")) > 7 * MIB
    lab.verify(mount)


def test_running_out_of_inodes(lab):
    mount = lab.mount(lab.image(block=1024, mke2fs=["-N", 128]))
    available = os.statvfs(mount.root).f_ffree
    with fails_with(errno.ENOSPC):
        for number in range(available + 1):
            (mount.root / str(number)).touch()
    assert len(os.listdir(mount.root)) == available + 1
    (mount.root / "0").unlink()
    wait_until(lambda: os.statvfs(mount.root).f_ffree == 1, "the inode to come back")
    (mount.root / "again").mkdir()
    lab.verify(mount)
