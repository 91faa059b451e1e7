"""Owners, modes and times."""

import os
import re
import stat
import time

import pytest

from harness.calls import PUNCH_HOLE, fallocate, opened, permissions, umask
from harness.host import run

SECOND = 10**9
# The kernel's clock for timestamps lags by up to a tick.
TICK_S = 0.025
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def test_owners_beyond_16_bits(volume, root):
    (root / "file").touch()
    (root / "link").symlink_to("file")
    os.chown(root / "file", 70_000, 4_000_000_000)
    os.chown(root / "file", 2**31, -1)
    os.lchown(root / "link", 1, 2)
    volume.remount()
    owners = [(path.lstat().st_uid, path.lstat().st_gid) for path in (root / "file", root / "link")]
    assert owners == [(2**31, 4_000_000_000), (1, 2)]


def test_every_mode_bit(volume, root):
    modes = [0, 0o7777, *(1 << bit for bit in range(12))]
    for mode in modes:
        (root / str(mode)).touch()
        (root / str(mode)).chmod(mode)
    volume.remount()
    assert [permissions(root / str(mode)) for mode in modes] == modes


@pytest.mark.parametrize("mask", [0, 0o027])
def test_the_umask_applies(root, mask):
    with umask(mask):
        (root / "folder").mkdir()
        (root / "file").touch()
        os.mkfifo(root / "fifo")
    found = [permissions(root / name) for name in ("folder", "file", "fifo")]
    assert found == [0o777 & ~mask, 0o666 & ~mask, 0o666 & ~mask]


def test_nanosecond_times_in_every_epoch(volume, root):
    seconds = [-(2**31) + 1, -1, 0, 2**31 - 1, 2**31, 2**32, 2**33 + 2**32]
    times = [second * SECOND + 123_456_789 for second in seconds]
    for moment in times:
        (root / str(moment)).touch()
        os.utime(root / str(moment), ns=(moment + 1, moment))
    volume.remount()
    for moment in times:
        status = (root / str(moment)).stat()
        assert (status.st_atime_ns, status.st_mtime_ns) == (moment + 1, moment)


def test_a_time_out_of_range_is_clamped(volume, root):
    (root / "file").touch()
    os.utime(root / "file", (-(2**40), 2**40))
    volume.remount()
    status = (root / "file").stat()
    assert (status.st_atime, status.st_mtime) == (-(2**31), 2**34 - 2**31 - 1)


def test_writeback_does_not_undo_a_set_mtime(volume, root):
    with opened(root / "file") as fd:
        os.write(fd, bytes(100_000))
        os.utime(fd, ns=(1, 2))
    volume.remount()
    assert (root / "file").stat().st_mtime_ns == 2


def test_which_times_each_change_moves(root):
    def moved(path, change):
        before = path.stat()
        time.sleep(TICK_S)
        change()
        after = path.stat()
        assert abs(after.st_ctime - time.time()) < 60
        return "m" * (after.st_mtime_ns > before.st_mtime_ns) + "c" * (
            after.st_ctime_ns > before.st_ctime_ns
        )

    file, folder = root / "file", root / "folder"
    folder.mkdir()
    with opened(file) as fd:
        changes = {
            "write": (file, lambda: os.write(fd, bytes(9000)), "mc"),
            "overwrite": (file, lambda: os.pwrite(fd, b"x", 0), "mc"),
            "punch": (file, lambda: fallocate(fd, PUNCH_HOLE, 0, 4096), "mc"),
            "ftruncate": (file, lambda: os.ftruncate(fd, 10), "mc"),
            "truncate": (file, lambda: os.truncate(file, 5), "mc"),
            "O_TRUNC": (file, lambda: file.write_bytes(b""), "mc"),
            "touch": (file, lambda: os.utime(file), "mc"),
            "fsync": (file, lambda: os.fsync(fd), ""),
            "chmod": (file, lambda: file.chmod(0o600), "c"),
            "chown": (file, lambda: os.chown(file, 1, 1), "c"),
            "setxattr": (file, lambda: os.setxattr(file, "user.a", b"1"), "c"),
            "link": (file, lambda: os.link(file, root / "second"), "c"),
            "rename": (file, lambda: os.rename(root / "second", root / "third"), "c"),
            "unlink": (file, lambda: os.unlink(root / "third"), "c"),
            "create in": (folder, (folder / "a").touch, "mc"),
            "rename out": (folder, lambda: os.rename(folder / "a", root / "a"), "mc"),
            "rename in": (folder, lambda: os.rename(root / "a", folder / "a"), "mc"),
            "unlink in": (folder, (folder / "a").unlink, "mc"),
        }
        found = {name: moved(path, change) for name, (path, change, _) in changes.items()}
    assert found == {name: expected for name, (_, _, expected) in changes.items()}


def described(root):
    """What stat(1) shows. It asks for the birth time, which takes a request of its own."""
    fields = "%n %.9W %.9Y %.9Z %f %h %u %g %i %s %b %t %T"
    return run("stat", "-c", fields, "file", "folder", "device", cwd=root).stdout


@pytest.mark.skipif(KERNEL < (6, 6), reason="FUSE carries birth times from Linux 6.6")
@pytest.mark.parametrize("inode_bytes", [128, 256])
def test_birth_times_agree_with_the_kernel(lab, transport, inode_bytes):
    image = lab.image(mke2fs=("-I", inode_bytes))
    mount = lab.mount(image, f"transport={transport}")
    (mount.root / "folder").mkdir()
    os.mknod(mount.root / "device", stat.S_IFCHR | 0o600, os.makedev(300, 70_000))
    (mount.root / "file").touch()
    time.sleep(TICK_S)
    (mount.root / "file").write_bytes(bytes(5000))
    os.chown(mount.root / "file", 1, 2)
    fresh = described(mount.root)
    mount.remount()
    assert described(mount.root) == fresh
    mount.unmount()
    with lab.kernel(image, "ro") as root:
        assert described(root) == fresh
