"""rename, with each of its flags."""

import errno
import os
import stat

import pytest

from harness import samples
from harness.calls import EXCHANGE, NOREPLACE, WHITEOUT, assert_holds, fails_with, opened, rename


def links(*paths):
    return [path.stat().st_nlink for path in paths]


def test_replacing_a_file_that_is_open(root):
    (root / "old").write_bytes(b"winner")
    (root / "new").write_bytes(b"loser")
    with opened(root / "new") as fd:
        rename(root / "old", root / "new")
        assert os.read(fd, 100) == b"loser"
        assert os.fstat(fd).st_nlink == 0
    assert not (root / "old").exists()
    assert_holds(root / "new", b"winner")


def test_replacing_a_name_of_another_type(volume, root):
    (root / "old").symlink_to("target")
    (root / "new").touch()
    rename(root / "old", root / "new")
    volume.remount()
    assert os.readlink(root / "new") == "target"


@pytest.mark.parametrize("entries", [0, 100], ids=["small", "indexed"])
def test_moving_a_directory_changes_its_parent(volume, root, entries):
    (root / "a").mkdir()
    (root / "b").mkdir()
    samples.create_all(root / "a/moved", samples.long_names(entries))
    rename(root / "a/moved", root / "b/moved")
    assert links(root / "a", root / "b") == [2, 3]
    volume.remount()
    # The kernel answers for ".." itself, so ask the disk.
    assert volume.image.inode_field("b/moved/..", "Inode") == str((root / "b").stat().st_ino)


def test_a_directory_replaces_only_an_empty_one(root):
    for name in ("a/source", "b/empty", "b/full/child"):
        (root / name).mkdir(parents=True)
    with fails_with(errno.ENOTEMPTY):
        rename(root / "a/source", root / "b/full")
    rename(root / "a/source", root / "b/empty")
    assert links(root / "a", root / "b") == [2, 4]
    rename(root / "b/full", root / "b/empty")
    assert links(root / "b") == [3]
    assert os.listdir(root / "b/empty") == ["child"]


def test_noreplace(root):
    (root / "a").write_bytes(b"a")
    (root / "b").write_bytes(b"b")
    with fails_with(errno.EEXIST):
        rename(root / "a", root / "b", NOREPLACE)
    rename(root / "a", root / "c", NOREPLACE)
    assert_holds(root / "b", b"b")
    assert_holds(root / "c", b"a")


def test_exchange_of_files(volume, root):
    (root / "a").write_bytes(b"a")
    (root / "b").write_bytes(b"b")
    rename(root / "a", root / "b", EXCHANGE)
    volume.remount()
    assert_holds(root / "a", b"b")
    assert_holds(root / "b", b"a")


def test_exchange_across_directories(volume, root):
    for name in ("a/one/in-one", "b/two/in-two"):
        (root / name).mkdir(parents=True)
    (root / "b/file").write_bytes(b"file")
    rename(root / "a/one", root / "b/two", EXCHANGE)
    assert links(root / "a", root / "b") == [3, 3]
    rename(root / "a/one", root / "b/file", EXCHANGE)
    assert links(root / "a", root / "b") == [2, 4]
    volume.remount()
    assert_holds(root / "a/one", b"file")
    assert os.listdir(root / "b/two") == ["in-one"]
    assert os.listdir(root / "b/file") == ["in-two"]


@pytest.mark.parametrize("replaces", [False, True], ids=["new name", "replacing"])
def test_whiteout(volume, root, replaces):
    (root / "old").write_bytes(b"data")
    if replaces:
        (root / "new").write_bytes(b"replaced")
    rename(root / "old", root / "new", WHITEOUT)
    volume.remount()
    status = (root / "old").lstat()
    assert (stat.S_IFMT(status.st_mode), status.st_rdev) == (stat.S_IFCHR, 0)
    assert_holds(root / "new", b"data")


def test_renames_that_split_the_block_of_the_old_name(volume, root):
    names = samples.long_names(200)
    samples.create_all(root / "folder", map(str, range(200)))
    for number, name in enumerate(names):
        rename(root / "folder" / str(number), root / "folder" / name)
    volume.remount()
    assert sorted(os.listdir(root / "folder")) == names
