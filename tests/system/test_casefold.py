"""Folders that ignore case. guest_features.py compares them with the kernel's."""

import errno
import os

import pytest

from harness import samples
from harness.calls import assert_holds, fails_with
from harness.host import run


def test_names_ignore_case_where_the_folder_says_so(lab):
    image = lab.image(block=1024, features="casefold")
    source = lab.new_path("file")
    source.write_bytes(b"found")
    names = [f"Straße-Ä-{number}" for number in range(300)]
    requests = (f"write {source} {name}" for name in names)
    image.debugfs("mkdir folded", "sif folded flags 0x40080000", "cd folded", *requests, write=True)
    image.debugfs(f"write {source} Plain", write=True)
    run("e2fsck", "-fyD", image, check=False)
    assert image.htree_levels("folded") > 0
    root = lab.mount(image, "ro").root
    assert sorted(os.listdir(root / "folded")) == sorted(names)
    for name in names:
        assert_holds(root / "folded" / name.upper(), b"found")
    assert not (root / "folded/absent").exists()
    assert not (root / "plain").exists()


@pytest.fixture
def folded(lab):
    mount = lab.mount(lab.image(block=1024, features="casefold"))
    (mount.root / "folded").mkdir()
    # The kernel hears that the name is absent while case still counts.
    assert not (mount.root / "folded/NAME").exists()
    run("chattr", "+F", mount.root / "folded")
    yield mount.root / "folded"
    mount.unmount()
    mount.image.assert_clean()


def test_no_spelling_outlives_a_change(folded):
    (folded / "name").write_bytes(b"first")
    assert_holds(folded / "NAME", b"first")
    (folded / "Name").unlink()
    assert not any((folded / name).exists() for name in ("name", "NAME"))

    (folded.parent / "name").write_bytes(b"second")
    (folded.parent / "name").rename(folded / "name")
    assert_holds(folded / "NAME", b"second")
    (folded / "NAME").rename(folded / "other")
    assert not (folded / "name").exists()
    assert os.listdir(folded) == ["other"]


def test_a_large_folder_is_indexed_as_e2fsck_expects(folded):
    names = [f"Straße-Ä-{number}" for number in range(2000)]
    samples.create_all(folded / "inherits", [*names, os.fsdecode(b"not \xff UTF-8")])
    for name in names[::2]:
        (folded / "INHERITS" / name.upper()).unlink()
    with fails_with(errno.EEXIST):
        os.mknod(folded / "inherits" / names[1].lower())
    assert len(os.listdir(folded / "inherits")) == 1001


def test_a_name_that_folds_to_dots_is_an_ordinary_one(folded):
    (folded / "..\N{SOFT HYPHEN}").mkdir()
    (folded / "..\N{SOFT HYPHEN}").rmdir()
    assert os.listdir(folded) == []


def test_the_flag_needs_the_feature_and_an_empty_folder(lab, folded):
    (folded / "file").touch()
    assert "not empty" in run("chattr", "-F", folded, check=False).stderr
    assert "not supported" in run("chattr", "+F", folded / "file", check=False).stderr
    plain = lab.mount(lab.image()).root / "lost+found"
    assert "not supported" in run("chattr", "+F", plain, check=False).stderr
