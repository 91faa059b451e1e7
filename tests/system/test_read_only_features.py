"""Volumes that aiosfs can read but not write."""

import errno
import fcntl
import os
import struct

import pytest

from harness import samples, tree
from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import MIB, run

ADD_ENCRYPTION_KEY, SET_ENCRYPTION_POLICY = 0xC0506617, 0x800C6613


@pytest.mark.parametrize(
    ("feature", "block_size"),
    [
        *(("bigalloc", 1024), ("bigalloc", 4096), ("ea_inode", 1024), ("encrypt", 4096)),
        *(("casefold", 4096), ("mmp", 4096), ("quota", 4096), ("project", 4096)),
        *(("verity", 4096), ("shared_blocks", 4096)),
    ],
)
def test_it_is_named_and_read_but_never_changed(lab, feature, block_size):
    """Scenario 21. The feature comes last, since the kernel here may lack it."""
    is_layout = feature in ("bigalloc", "ea_inode")
    image = lab.image(160 * MIB, block=block_size, features=feature if is_layout else None)
    with lab.kernel(image) as root:
        samples.populate(root / "samples")
        os.setxattr(root / "samples/short-link", "trusted.big", noise(900), follow_symlinks=False)
        if feature == "ea_inode":
            os.setxattr(root / "samples", "user.huge", noise(20_000))
    expected = lab.kernel_snapshot(image)
    if feature == "shared_blocks":
        image.debugfs(f"feature {feature}", write=True)
    elif not is_layout:
        run("tune2fs", "-O", feature, image)
    before = image.digest()

    assert feature in lab.refusal(image, "-o", "rw")
    mount = lab.mount(image)
    tree.assert_same(expected, tree.snapshot(mount.root), "against the kernel")
    with fails_with(errno.EROFS):
        (mount.root / "new").touch()
    mount.unmount()
    (line,) = mount.log().splitlines()
    assert feature in line
    assert image.digest() == before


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


def encrypt(root, folder):
    request = bytearray(struct.pack("<I36xI36x", 2, 64) + noise(64))
    with opened(root, os.O_RDONLY) as fd:
        fcntl.ioctl(fd, ADD_ENCRYPTION_KEY, request)
    with opened(folder, os.O_RDONLY) as fd:
        fcntl.ioctl(fd, SET_ENCRYPTION_POLICY, bytes([2, 1, 4, 0, 0, 0, 0, 0]) + request[8:24])


def locked_view(folder):
    return {
        entry.name: (
            entry.inode(),
            os.lstat(entry).st_mode,
            entry.is_symlink() and os.readlink(entry),
        )
        for entry in os.scandir(folder)
    }


@pytest.mark.parametrize(("features", "count"), [("", 3), ("", 200), (",^dir_index", 200)])
def test_encrypted_names_are_the_kernels_and_contents_need_a_key(lab, features, count):
    image = lab.image(features=f"encrypt{features}")
    with lab.kernel(image) as root:
        (root / "secret").mkdir()
        encrypt(root, root / "secret")
        samples.create_all(root / "secret", [*map(str, range(count)), "n" * 255])
        (root / "secret/link").symlink_to("target")
    with lab.kernel(image, "ro") as root:
        expected = locked_view(root / "secret")
    secret = lab.mount(image, "ro").root / "secret"
    # Before the listing, which would tell the kernel of them all.
    for name, (_, _, target) in expected.items():
        if not target:
            with fails_with(errno.ENOKEY):
                (secret / name).read_bytes()
    assert locked_view(secret) == expected
    assert not (secret / "0").exists()
