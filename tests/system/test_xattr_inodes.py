"""ea_inode: values that are too large for a block."""

import errno
import os
import random

import pytest

from harness import samples, tree
from harness.calls import fails_with, noise, opened, outcome
from harness.host import MIB, run, wait_until
from test_differential import run_in_step

UNRELATED = ("inode", "mtime", "ctime", "size")


def value_step(dice):
    """Return a description, and a function that takes the root to act on."""
    name, key = str(dice.randrange(6)), f"user.{dice.randrange(4)}"
    value = noise(dice.choice([0, 30, 700, 1024, 5000, 65536]), dice.randrange(2))
    owner = dice.randrange(3)
    operations = {
        "mknod": lambda root: os.mknod(root / name),
        "unlink": lambda root: os.unlink(root / name),
        "chown": lambda root: os.chown(root / name, owner, owner),
        "set": lambda root: os.setxattr(root / name, key, value),
        "get": lambda root: os.getxattr(root / name, key),
        "remove": lambda root: os.removexattr(root / name, key),
    }
    operation = dice.choices(list(operations), weights=[2, 1, 1, 8, 3, 2])[0]
    return f"{operation} {name} {key} size={len(value)}", operations[operation]


def used_inodes(root):
    report = os.statvfs(root)
    return report.f_files - report.f_ffree


@pytest.mark.parametrize("features", ["", ",bigalloc", ",^extent,^64bit,^metadata_csum", ",quota"])
def test_random_values_are_the_kernels(lab, features, medium):
    mount = lab.mount_on(medium, lab.image(block=1024, features=f"ea_inode{features}"))
    with lab.kernel(lab.image(features="ea_inode")) as oracle:
        run_in_step(value_step, features, mount.root, oracle)
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(mount.root), "at the end", UNRELATED)
    if "quota" not in features:
        lab.verify(mount)
    else:
        mount.unmount()
        mount.image.assert_clean()


def test_each_frees_what_the_other_has_made(lab):
    image, dice = lab.image(features="ea_inode"), random.Random(1)
    before = image.header()["Free blocks"], image.header()["Free inodes"]

    def work(root):
        for _ in range(150):
            assert outcome(value_step(dice)[1], root) not in ("ENOSPC", "EIO", "EUCLEAN")

    for _ in range(3):
        with lab.kernel(image) as root:
            work(root)
        mount = lab.mount(image)
        work(mount.root)
        lab.verify(mount)
    mount.start()
    run("sh", "-c", "rm [0-9]", cwd=mount.root)
    lab.verify(mount)
    assert (image.header()["Free blocks"], image.header()["Free inodes"]) == before


def test_equal_values_share_an_inode(lab):
    mount = lab.mount(lab.image(features="ea_inode"))
    samples.create_all(mount.root, "abc")
    before = used_inodes(mount.root)
    for name in "abc":
        os.setxattr(mount.root / name, f"user.{name}", noise(20_000))
    assert used_inodes(mount.root) == before + 1
    os.removexattr(mount.root / "a", "user.a")
    assert os.getxattr(mount.root / "c", "user.c") == noise(20_000)
    lab.verify(mount)


def test_leaving_a_block_that_the_kernel_shared(lab):
    image = lab.image(features="ea_inode", mke2fs=["-I", 128])
    with lab.kernel(image) as root:
        samples.create_all(root, "abcde")
        for name in "abcde":
            os.setxattr(root / name, "user.one", noise(9000, 1))
            os.setxattr(root / name, "user.two", noise(9000, 2))
    assert image.inode_field("a", "File ACL") == image.inode_field("e", "File ACL")
    mount = lab.mount(image)
    for change in (
        lambda: os.setxattr(mount.root / "a", "user.more", b"small"),
        lambda: os.removexattr(mount.root / "b", "user.one"),
        lambda: os.unlink(mount.root / "c"),
        lambda: run("sh", "-c", "rm ?", cwd=mount.root),
    ):
        change()
        lab.verify(mount)
        mount.start()
    assert used_inodes(mount.root) == 11


def test_a_long_acl_is_inherited_and_follows_chmod(lab):
    mount = lab.mount(lab.image(block=1024, features="ea_inode"))
    run("setfacl", "-m", ",".join(f"d:u:{user}:r" for user in range(1000, 1400)), mount.root)
    (mount.root / "folder").mkdir()
    (mount.root / "folder").chmod(0o700)
    with opened(mount.root / "folder", os.O_TMPFILE | os.O_RDWR) as fd:
        assert len(os.getxattr(fd, "system.posix_acl_access")) > 3200
    lab.verify(mount)


def test_a_value_that_does_not_fit_leaves_the_old_one(lab):
    mount = lab.mount(lab.image(16 * MIB, features="ea_inode"))
    os.setxattr(mount.root, "user.note", noise(9000))
    (mount.root / "spare").write_bytes(noise(30_000))
    samples.fill(mount.root / "file")
    (mount.root / "spare").unlink()
    with fails_with(errno.ENOSPC):
        os.setxattr(mount.root, "user.note", noise(65536))
    assert os.getxattr(mount.root, "user.note") == noise(9000)
    lab.verify(mount)


def test_a_changed_value_is_not_served(lab):
    mount = lab.mount(lab.image(features="ea_inode"))
    os.setxattr(mount.root, "user.note", noise(9000))
    mount.unmount()
    mount.image.flip(mount.image.extents("<12>")[0].pblk * 4096)
    with fails_with(errno.EBADMSG):
        os.getxattr(lab.mount(mount.image, "ro").root, "user.note")


def with_one_value(lab):
    """The file is inode 12, and its value 13. The entry is in a block."""
    image = lab.image(features="ea_inode,^metadata_csum", mke2fs=["-I", 128])
    with lab.kernel(image) as root:
        (root / "file").touch()
        os.setxattr(root / "file", "user.note", noise(9000))
    return image


def test_a_value_in_lustres_old_form_is_read_and_freed(lab):
    image = with_one_value(lab)
    generation = image.inode_field("file", "Generation")
    image.debugfs("sif <13> mtime @12", f"sif <13> generation {generation}", write=True)
    mount = lab.mount(image)
    assert os.getxattr(mount.root / "file", "user.note") == noise(9000)
    (mount.root / "file").unlink()
    lab.verify(mount)


def test_a_file_that_names_itself_as_a_value_is_damage(lab):
    image = with_one_value(lab)
    image.write(int(image.inode_field("file", "File ACL")) * 4096 + 36, bytes([12]))
    mount = lab.mount(image)
    (mount.root / "file").unlink()
    wait_until(lambda: "is damaged" in mount.log(), "the damage to be reported")
