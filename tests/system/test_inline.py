"""Inline data is read where it is, and moves to a block once it has to grow."""

import errno
import os

import pytest

from harness import tree
from harness.calls import (
    EXCHANGE,
    PUNCH_HOLE,
    fails_with,
    fallocate,
    noise,
    opened,
    opened_across_crash,
    rename,
)
from harness.host import KIB, MIB, run

INLINE_FLAG = 0x10000000


def make_small_things(root):
    for name in ("folder", "wide", "empty", "other"):
        (root / name).mkdir()
    for size in (0, 1, 60, 61, 120):
        (root / f"file{size}").write_bytes(noise(size, size))
    (root / "folder/a").write_bytes(b"a")
    # More than the root holds.
    for name in "abcdefgh":
        (root / "wide" / name).touch()
    os.setxattr(root / "file1", "user.note", b"beside the data")


def on_file(action):
    def act(root):
        with opened(root / "file120") as fd:
            action(fd)

    return act


CHANGES = {
    "overwrite": on_file(lambda fd: os.pwrite(fd, b"new", 59)),
    "write far": on_file(lambda fd: os.pwrite(fd, b"new", MIB)),
    "shrink": on_file(lambda fd: os.ftruncate(fd, 7)),
    "shrink a little": on_file(lambda fd: os.ftruncate(fd, 101)),
    "shrink and grow": on_file(lambda fd: (os.ftruncate(fd, 7), os.ftruncate(fd, 200))),
    "empty": on_file(lambda fd: os.ftruncate(fd, 0)),
    "grow": on_file(lambda fd: os.ftruncate(fd, 9000)),
    "punch": on_file(lambda fd: fallocate(fd, PUNCH_HOLE, 10, 80)),
    "allocate": on_file(lambda fd: fallocate(fd, 0, 0, 9000)),
    "xattr": on_file(lambda fd: os.setxattr(fd, "user.big", noise(300))),
    "remove xattr": lambda root: os.removexattr(root / "file1", "user.note"),
    "create": lambda root: (root / "wide/new").touch(),
    "link": lambda root: os.link(root / "file61", root / "empty/link"),
    "unlink": lambda root: (root / "wide/h").unlink(),
    "unlink the first": lambda root: (root / "wide/a").unlink(),
    "rename": lambda root: (root / "wide/h").rename(root / "wide/longer name"),
    "replace": lambda root: (root / "wide/a").rename(root / "wide/h"),
    "rmdir": lambda root: (root / "empty").rmdir(),
    "remove all": lambda root: run("rm", "-r", root / "wide", *root.glob("file*")),
    "move a folder": lambda root: (root / "wide").rename(root / "other/wide"),
    "exchange": lambda root: rename(root / "folder/a", root / "wide", EXCHANGE),
}


@pytest.fixture
def image(lab):
    image = lab.image(16 * MIB, block=1024, features="inline_data", mke2fs=["-m0"], garbage=True)
    with lab.kernel(image) as root:
        make_small_things(root)
    for name in ("wide", "file120"):
        assert int(image.inode_field(name, "Flags"), 16) & INLINE_FLAG
    return image


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_the_kernels_result(lab, image, change):
    # Without inline data, since some kernels lose it when they move it to a block.
    with lab.kernel(lab.image(16 * MIB, block=1024)) as root:
        make_small_things(root)
        CHANGES[change](root)
        expected = tree.snapshot(root)
    mount = lab.mount(image)
    CHANGES[change](mount.root)
    # A file's size is part of its content. A folder's depends on where its names are.
    ignored = ("inode", "mtime", "ctime", "size")
    tree.assert_same(expected, tree.snapshot(mount.root), change, ignored)
    lab.verify(mount)


def test_it_is_not_taken_for_a_hole(lab, image):
    image.debugfs(f"symlink link {'t' * 100}", write=True)
    lab.assert_reads_like_kernel(image)
    mount = lab.mount(image, "ro")
    with opened(mount.root / "file120", os.O_RDONLY) as fd:
        assert os.fstat(fd).st_blocks == 1
        assert (os.lseek(fd, 5, os.SEEK_DATA), os.lseek(fd, 5, os.SEEK_HOLE)) == (5, 120)


def test_a_full_disk_keeps_it_whole_and_lets_it_be_removed(lab, image):
    mount = lab.mount(image)
    with opened(mount.root / "filler") as fd, fails_with(errno.ENOSPC):
        for offset in range(0, 16 * MIB, 64 * KIB):
            fallocate(fd, 0, offset, 64 * KIB)
    with opened(mount.root / "file120") as fd, fails_with(errno.ENOSPC):
        os.write(fd, b"no room")
    assert (mount.root / "file120").read_bytes() == noise(120, 120)
    run("rm", "-r", mount.root / "wide")
    lab.verify(mount)


@pytest.mark.parametrize("change", ["unlink", "shrink", "replace"])
def test_giving_space_back_takes_none(lab, image, change):
    mount = lab.mount(image)
    CHANGES[change](mount.root)
    lab.verify(mount)
    for name in ("wide", "file120"):
        assert int(image.inode_field(name, "Flags"), 16) & INLINE_FLAG


@pytest.mark.parametrize("crasher", ["aiosfs", "kernel"])
def test_an_unlinked_file_gives_back_its_xattr_block(lab, image, crasher):
    """The power-cut rig avoids such an orphan, since e2fsck 1.47.0 leaks the block."""

    def unlink_while_open(root, fd):
        os.setxattr(fd, "user.big", noise(600))
        (root / "file60").unlink()
        os.fsync(fd)

    if crasher == "kernel":
        with lab.kernel(image) as root, opened(root / "file60") as fd:
            unlink_while_open(root, fd)
            image = image.copy("dirty")
    else:
        mount = lab.mount(image, "commit=600")
        with opened_across_crash(mount.root / "file60") as fd:
            unlink_while_open(mount.root, fd)
            mount.crash()
    mount = lab.mount(image)
    assert mount.counters()["orphans_cleaned"] == (crasher == "kernel")
    mount.unmount()
    image.assert_clean()
