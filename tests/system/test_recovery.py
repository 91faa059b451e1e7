"""Mounting a volume that was not unmounted: journal replay and orphan clean-up."""

import errno
import os

import pytest

from harness import samples, tree
from harness.calls import assert_holds, fails_with, fsync_path, noise, opened, opened_across_crash
from harness.host import MIB, run

ORPHAN_KINDS = pytest.mark.parametrize("features", ["^orphan_file", "orphan_file"])
JOURNAL_MAGIC = bytes.fromhex("c03b3998")


def left_dirty_by_kernel(lab, block_size, features, options="rw"):
    """Copy an image while the kernel has it mounted, with revoked blocks in reuse as data."""
    image = lab.image(block=block_size, features=features)
    with lab.kernel(image, f"commit=600,{options}") as root:
        samples.create_all(root / "doomed", samples.long_names(200))
        samples.write_islands(root / "doomed/islands", block_size, range(300))
        run("rm", "-r", root / "doomed")
        fsync_path(root)
        samples.populate(root / "samples")
        for path in (root / "samples").iterdir():
            if not path.is_symlink() and path.is_file():
                fsync_path(path)
        fsync_path(root)
        expected = tree.snapshot(root)
        dirty = image.copy("dirty")
    assert dirty.needs_recovery()
    assert int(dirty.header()["Journal start"]) > 0
    return dirty, expected


@pytest.mark.parametrize(
    ("block_size", "features", "options"),
    [
        (4096, "^orphan_file", "rw"),
        (2048, "metadata_csum_seed", "rw"),
        (1024, "orphan_file", "rw"),
        (4096, "^orphan_file", "data=journal"),
        # The journal then has one checksum over each whole transaction.
        (4096, "^metadata_csum", "journal_checksum"),
        (1024, "^metadata_csum,^64bit", "data=writeback,journal_async_commit"),
    ],
)
def test_the_kernels_journal_is_replayed(lab, block_size, features, options):
    image, expected = left_dirty_by_kernel(lab, block_size, features, options)
    mount = lab.mount(image)
    assert mount.counters()["replayed_transactions"] >= 2
    tree.assert_same(expected, tree.snapshot(mount.root), "after replay")
    (mount.root / "samples/size-1").write_bytes(b"written after replay")
    lab.verify(mount)


def test_a_read_only_mount_replays_in_memory(lab):
    image, expected = left_dirty_by_kernel(lab, 4096, "orphan_file")
    before = image.digest()
    mount = lab.mount(image, "ro")
    tree.assert_same(expected, tree.snapshot(mount.root), "after replay")
    with fails_with(errno.EROFS):
        (mount.root / "new").touch()
    mount.unmount()
    assert image.digest() == before


@pytest.mark.parametrize("checksums", ["", "-c -v 2", "-c -v 3"], ids=["none", "v2", "v3"])
def test_replay_honours_escapes_revokes_and_a_missing_commit(lab, checksums):
    image = lab.image()
    old = noise(3 * 4096)
    with lab.kernel(image) as root:
        (root / "file").write_bytes(old)
    escaped, revoked, uncommitted = (
        int(image.debugfs(f"bmap file {lblk}").split()[-1]) for lblk in range(3)
    )
    new = lab.new_path("block")
    new.write_bytes(JOURNAL_MAGIC + noise(4092, 1))
    image.debugfs(
        f"journal_open {checksums}",
        f"journal_write -b {escaped} {new}",
        f"journal_write -b {revoked} {new}",
        f"journal_write -r {revoked}",
        f"journal_write -c -b {uncommitted} {new}",
        "journal_close",
        write=True,
    )
    mount = lab.mount(image)
    assert_holds(mount.root / "file", new.read_bytes() + old[4096:])
    lab.verify(mount)


def test_we_escape_a_logged_block_that_looks_like_the_journals_own(lab):
    target = JOURNAL_MAGIC + b"t" * 100
    mount = lab.mount(lab.image())
    os.symlink(target, mount.root / "link")
    fsync_path(mount.root)
    mount.crash()
    with lab.kernel(mount.source) as root:
        assert os.readlink(os.fsencode(root / "link")) == target


def test_we_revoke_logged_blocks_before_they_hold_data(lab):
    image = lab.image(16 * MIB, block=1024, mke2fs=["-J", "size=4", "-m0"])
    mount = lab.mount(image)
    for number in range(100):
        (mount.root / f"folder{number}").mkdir()
        (mount.root / f"folder{number}/link").symlink_to("t" * 100)
    fsync_path(mount.root)
    run("rm", "-r", *mount.root.glob("folder*"))
    # Only filling the volume makes sure that the freed blocks are taken.
    data = noise(16 * MIB)
    length = 0
    with opened_across_crash(mount.root / "file") as fd:
        with fails_with(errno.ENOSPC):
            while length < len(data):
                length += os.write(fd, data[length : length + 8192])
        os.fsync(fd)
        mount.crash()
    with lab.kernel(image) as root:
        assert_holds(root / "file", data[:length])
    image.assert_clean()


@ORPHAN_KINDS
def test_the_kernels_orphans_are_freed(lab, features):
    image = lab.image(features=features)
    empty = image.header()
    with lab.kernel(image) as root, opened(root / "a") as first, opened(root / "b") as second:
        for name, fd in (("a", first), ("b", second)):
            os.write(fd, noise(MIB))
            (root / name).unlink()
            os.fsync(fd)
        fsync_path(root)
        dirty = image.copy("dirty")
    mount = lab.mount(dirty)
    assert mount.counters()["orphans_cleaned"] == 2
    lab.verify(mount)
    for field in ("Free blocks", "Free inodes"):
        assert dirty.header()[field] == empty[field]


@ORPHAN_KINDS
@pytest.mark.parametrize("cleaner", ["aiosfs", "kernel"])
def test_our_unlinked_files_leave_no_orphans(lab, features, cleaner):
    image = lab.image(features=features)
    empty = image.header()
    mount = lab.mount(image)
    with (
        opened_across_crash(mount.root / "file") as unlinked,
        opened_across_crash(mount.root, os.O_TMPFILE | os.O_RDWR) as nameless,
    ):
        (mount.root / "file").unlink()
        for fd in (unlinked, nameless):
            os.write(fd, noise(MIB))
            os.fsync(fd)
        mount.crash()
    if cleaner == "kernel":
        with lab.kernel(image):
            pass
    else:
        mount = lab.mount(image)
        assert mount.counters()["orphans_cleaned"] == 0
        mount.unmount()
    image.assert_clean()
    for field in ("Free blocks", "Free inodes"):
        assert image.header()[field] == empty[field]


def test_an_interrupted_truncation_is_finished(lab):
    image = lab.image(features="^orphan_file")
    data = noise(MIB)
    with lab.kernel(image) as root:
        (root / "file").write_bytes(data)
    inode = image.inode_field("file", "Inode")
    image.debugfs("sif file size 5000", f"ssv last_orphan {inode}", write=True)
    mount = lab.mount(image)
    assert_holds(mount.root / "file", data[:5000])
    lab.verify(mount)
    assert sum(extent.length for extent in image.extents("file")) == 2
