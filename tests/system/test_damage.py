"""Damaged metadata gives an error and a log line, never a crash, and is not made worse."""

import errno
import mmap
import os
import random
import re
from contextlib import suppress

import pytest

from harness import samples, tree
from harness.calls import CUT_SHORT, assert_holds, fails_with, fsync_path, opened_across_crash
from harness.host import run, wait_until

BLOCK = 4096
DAMAGE = (errno.EUCLEAN, errno.EBADMSG, errno.EIO)
NAMES = samples.long_names(100)


@pytest.fixture
def image(lab):
    """One block group, so that every allocation meets the same bitmaps."""
    image = lab.image(block=BLOCK)
    with lab.kernel(image) as root:
        (root / "healthy").write_bytes(b"healthy")
        (root / "plain").write_bytes(b"plain")
        samples.create_all(root / "small", ["entry"])
        samples.create_all(root / "indexed", NAMES)
        samples.write_islands(root / "deep", BLOCK, range(20))
        (root / "labelled").touch()
        os.setxattr(root / "labelled", "user.big", bytes(1000))
    return image


def block_offset(image, name, lblk):
    return int(image.debugfs(f"bmap {name} {lblk}").split()[-1]) * BLOCK


def extent_node_offset(image):
    return int(re.search(r"\(ETB0\):(\d+)", image.debugfs("stat deep"))[1]) * BLOCK


def xattr_offset(image):
    return int(image.inode_field("labelled", "File ACL")) * BLOCK


def write_a_file(root):
    (root / "new").write_bytes(bytes(100_000))
    fsync_path(root / "new")


# Where to change one byte so that only the checksum can tell, and what then meets it.
CHECKSUMMED = {
    "inode": (
        lambda image: image.inode_offset("plain") + 0x10,
        lambda root: (root / "plain").stat(),
    ),
    "directory block": (
        lambda image: block_offset(image, "small", 0) + 2000,
        lambda root: (root / "small/entry").stat(),
    ),
    "htree root": (
        lambda image: block_offset(image, "indexed", 0) + 0x28,
        lambda root: (root / "indexed" / NAMES[0]).stat(),
    ),
    "extent node": (
        lambda image: extent_node_offset(image) + 8,
        lambda root: (root / "deep").read_bytes(),
    ),
    "xattr block": (
        lambda image: xattr_offset(image) + 2000,
        lambda root: os.getxattr(root / "labelled", "user.big"),
    ),
    "block bitmap": (lambda image: image.bitmap_block("Block") * BLOCK + 2000, write_a_file),
    "inode bitmap": (lambda image: image.bitmap_block("Inode") * BLOCK + 1000, write_a_file),
}

# debugfs keeps the checksum right. Words 0 and 1 of i_block are the extent header, 4 and 5 the
# first extent's length and start.
IMPOSSIBLE = {
    "extent magic": "sif plain block[0] 0x1f30b",
    "extent count": "sif plain block[0] 0xfffff30a",
    "extent depth": "sif plain block[1] 0x400004",
    "empty extent": "sif plain block[4] 0",
    "extent past the volume": "sif plain block[5] 0x7fffffff",
    "extent over the descriptors": "sif plain block[5] 1",
    "extra_isize": "sif plain extra_isize 4000",
    "file type": "sif plain mode 0170644",
    "name of a freed inode": "sif plain links_count 0",
}


def stop(mount):
    run("umount", mount.root)
    assert mount.wait() in (0, 1, 32), "aiosfs crashed"


def assert_contained(lab, image, meet):
    mount = lab.mount(image)
    # A write learns of a damaged bitmap late, when the volume may already refuse changes.
    with fails_with(*DAMAGE, *([errno.EROFS] if meet is write_a_file else [])):
        meet(mount.root)
    assert "damaged" in mount.log()
    assert_holds(mount.root / "healthy", b"healthy")
    with fails_with(errno.EROFS):
        (mount.root / "after").mkdir()
    stop(mount)
    assert "error" in image.header()["Filesystem state"]
    assert run("e2fsck", "-fy", image, check=False).returncode in (0, 1)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "healthy", b"healthy")


@pytest.mark.parametrize("structure", CHECKSUMMED)
def test_a_bad_checksum(lab, image, structure):
    locate, meet = CHECKSUMMED[structure]
    image.flip(locate(image))
    assert_contained(lab, image, meet)


@pytest.mark.parametrize("fault", IMPOSSIBLE)
def test_an_impossible_inode_with_a_good_checksum(lab, image, fault):
    image.debugfs(IMPOSSIBLE[fault], write=True)
    assert_contained(lab, image, lambda root: (root / "plain").read_bytes())


def meet_a_bad_inode(lab, image, options):
    image.flip(image.inode_offset("plain") + 0x10)
    mount = lab.mount(image, options)
    (mount.root / "accepted").write_bytes(b"accepted")
    with fails_with(*DAMAGE, *CUT_SHORT):
        (mount.root / "plain").stat()
    return mount


def test_errors_continue_goes_on_writing(lab, image):
    mount = meet_a_bad_inode(lab, image, "errors=continue")
    (mount.root / "after").write_bytes(b"after")
    stop(mount)
    assert "error" in image.header()["Filesystem state"]
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "after", b"after")


@pytest.mark.parametrize("policy", ["remount-ro", "panic"])
def test_what_was_accepted_before_the_damage_is_kept(lab, image, policy):
    mount = meet_a_bad_inode(lab, image, f"errors={policy}")
    if policy == "panic":
        assert mount.wait() == 1
        mount.detach()
    else:
        stop(mount)
    with lab.kernel(image) as root:
        assert_holds(root / "accepted", b"accepted")
    assert "error" in image.header()["Filesystem state"]


def test_pages_that_the_kernel_holds_are_still_written_after_damage(lab, image):
    image.flip(image.inode_offset("plain") + 0x10)
    mount = lab.mount(image)
    with (mount.root / "healthy").open("r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        pages[:] = b"changed"
        with fails_with(*DAMAGE):
            (mount.root / "plain").stat()
        pages.flush()
    stop(mount)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "healthy", b"changed")


def test_a_writer_that_keeps_trying_does_not_put_off_the_panic(lab, image):
    image.flip(image.inode_offset("plain") + 0x10)
    mount = lab.mount(image, "errors=panic,commit=600")
    with opened_across_crash(mount.root / "busy") as fd:

        def write_and_look():
            with suppress(OSError):
                os.write(fd, b"x")
            return mount.has_exited()

        for _ in range(100):
            write_and_look()
        with fails_with(*DAMAGE, *CUT_SHORT):
            (mount.root / "plain").stat()
        wait_until(write_and_look, "the panic", 10)
    mount.detach()
    with lab.kernel(image) as root:
        assert_holds(root / "busy", b"x" * 100)


def test_a_read_only_mount_does_not_record_the_damage(lab, image):
    image.flip(image.inode_offset("plain") + 0x10)
    before = image.digest()
    mount = lab.mount(image, "ro")
    with fails_with(*DAMAGE):
        (mount.root / "plain").stat()
    stop(mount)
    assert image.digest() == before


@pytest.mark.parametrize(
    "locate",
    [
        pytest.param(lambda _: BLOCK + 0x0C, id="group descriptor"),
        pytest.param(lambda image: image.inode_offset("<8>") + 0x10, id="journal inode"),
        pytest.param(lambda image: block_offset(image, "<8>", 0), id="journal superblock"),
    ],
)
def test_damage_that_stops_the_mount(lab, image, locate):
    image.flip(locate(image))
    before = image.digest()
    assert "damaged" in lab.refusal(image)
    assert image.digest() == before


@pytest.mark.parametrize("seed", range(6))
def test_random_inode_fields_never_crash_the_daemon(lab, image, seed):
    dice = random.Random(seed)
    victims = ["plain", "small", "indexed", "deep", "labelled"]
    fields = ["size", "flags", "blocks", "file_acl", *(f"block[{word}]" for word in range(9))]
    values = [0, 1, 4096, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF]
    inodes = {name: image.inode_field(name, "Inode") for name in victims}
    for inode in inodes.values():
        image.debugfs(f"sif <{inode}> {dice.choice(fields)} {dice.choice(values)}", write=True)
    dice.shuffle(victims)
    for access in ("ro", "rw"):
        mount = lab.mount(image, access)
        for name in victims:
            with suppress(OSError):
                tree.describe(mount.root / name)
            run("rm", "-rf", mount.root / name, check=False)
        assert_holds(mount.root / "healthy", b"healthy")
        stop(mount)
