"""Extended attributes, in the inode and in a block."""

import ctypes
import errno
import os

from harness.calls import as_user, checked, fails_with, libc, noise
from harness.host import NOBODY


def all_xattrs(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_every_namespace_and_size(volume, root):
    wanted = {
        "user.empty": b"",
        "user.small": b"\0binary\xff",
        "user.größe": b"a name with high bytes",
        "trusted.large": noise(400),
        "security.label": b"label",
        "user." + "n" * 250: b"longest name",
    }
    (root / "file").touch()
    (root / "folder").mkdir()
    for path in (root / "file", root / "folder"):
        for name, value in wanted.items():
            os.setxattr(path, name, value)
    volume.remount()
    assert all_xattrs(root / "file") == all_xattrs(root / "folder") == wanted


def test_flags_and_errors(root, block):
    path = root / "file"
    path.touch()
    with fails_with(errno.ENODATA):
        os.setxattr(path, "user.a", b"1", os.XATTR_REPLACE)
    os.setxattr(path, "user.a", b"first", os.XATTR_CREATE)
    with fails_with(errno.EEXIST):
        os.setxattr(path, "user.a", b"2", os.XATTR_CREATE)
    with fails_with(errno.ENOSPC, errno.ERANGE, errno.E2BIG):
        os.setxattr(path, "user.a", bytes(block + 1))
    with fails_with(errno.EOPNOTSUPP):
        os.setxattr(path, "bogus.a", b"1")
    for call in (os.getxattr, os.removexattr):
        with fails_with(errno.ENODATA):
            call(path, "user.b")
    name = os.fsencode(path)
    assert libc.getxattr(name, b"user.a", None, 0) == len(b"first")
    assert libc.listxattr(name, None, 0) == len(b"user.a\0")
    with fails_with(errno.ERANGE):
        checked(libc.getxattr(name, b"user.a", ctypes.create_string_buffer(2), 2))
    with fails_with(errno.ERANGE):
        checked(libc.listxattr(name, ctypes.create_string_buffer(2), 2))
    assert all_xattrs(path) == {"user.a": b"first"}


def test_a_block_is_taken_only_while_it_is_needed(root, block):
    path = root / "file"
    path.touch()
    os.setxattr(path, "user.a", b"small")
    assert path.stat().st_blocks == 0
    os.setxattr(path, "user.a", noise(500))
    assert path.stat().st_blocks * 512 == block
    os.removexattr(path, "user.a")
    assert path.stat().st_blocks == 0


def test_filling_all_the_room(volume, root):
    path = root / "file"
    path.touch()
    stored = {}
    with fails_with(errno.ENOSPC):
        for number in range(1000):
            # Names of mixed lengths, out of order, exercise the block's sorting.
            name, value = f"user.{number * 7919 % 1000}", noise(number % 30, number)
            os.setxattr(path, name, value)
            stored[name] = value
    assert len(stored) > 20
    for name in list(stored)[::2]:
        os.removexattr(path, name)
        del stored[name]
    volume.remount()
    assert all_xattrs(path) == stored


def test_symlinks_and_special_files_keep_their_targets(volume, root):
    (root / "link").symlink_to("target")
    os.mkfifo(root / "fifo")
    for name in ("link", "fifo"):
        os.setxattr(root / name, "trusted.large", noise(500), follow_symlinks=False)
    volume.remount()
    assert os.readlink(root / "link") == "target"
    assert os.getxattr(root / "link", "trusted.large", follow_symlinks=False) == noise(500)
    (root / "fifo").unlink()


def test_trusted_names_are_hidden_from_ordinary_users(root):
    (root / "file").touch()
    os.setxattr(root / "file", "trusted.secret", b"1")
    os.setxattr(root / "file", "user.open", b"1")
    with as_user(NOBODY):
        assert os.listxattr(root / "file") == ["user.open"]


def test_a_block_that_the_kernel_shared_is_copied_on_write(lab):
    image = lab.image()
    names, value = ["changed", "stripped", "deleted", "untouched"], noise(1000)
    with lab.kernel(image) as root:
        for name in names:
            (root / name).touch()
            os.setxattr(root / name, "user.shared", value)
    assert len({image.inode_field(name, "File ACL") for name in names}) == 1
    mount = lab.mount(image)
    os.setxattr(mount.root / "changed", "user.shared", noise(1000, 1))
    os.removexattr(mount.root / "stripped", "user.shared")
    (mount.root / "deleted").unlink()
    mount.remount()
    assert all_xattrs(mount.root / "changed") == {"user.shared": noise(1000, 1)}
    assert all_xattrs(mount.root / "untouched") == {"user.shared": value}
    lab.verify(mount)
