"""Files that are mapped by indirect blocks, and volumes without a journal."""

import errno
import os

import pytest

from harness import samples
from harness.calls import (
    PUNCH_HOLE,
    assert_holds,
    fails_with,
    fallocate,
    noise,
    opened,
    opened_across_crash,
)
from harness.host import KIB, MIB, run

EXT3 = ["-t", "ext3"]
# With blocks of 1 KiB: where each kind of table begins, and where the last ends.
SINGLE, DOUBLE, TRIPLE, END = 12, 12 + 256, 12 + 256 + 256**2, 12 + 256 + 256**2 + 256**3


def free_blocks(image):
    return int(image.header()["Free blocks"])


def write_across_every_border(path):
    with opened(path) as fd:
        for lblk in (SINGLE, DOUBLE, DOUBLE + 256, TRIPLE, TRIPLE + 256**2, END - 2):
            os.pwrite(fd, noise(3000, lblk), lblk * KIB - 1500)
        os.fsync(fd)


def test_tables_come_and_go(lab):
    image = lab.image(block=1024, mke2fs=EXT3, garbage=True)
    empty = free_blocks(image)
    with lab.kernel(image) as root:
        write_across_every_border(root / "theirs")
    mount = lab.mount(image)
    write_across_every_border(mount.root / "ours")
    lab.verify(mount)
    assert image.inode_field("ours", "Blockcount") == image.inode_field("theirs", "Blockcount")

    mount = lab.mount(image)
    os.truncate(mount.root / "theirs", TRIPLE * KIB + 1)
    with opened(mount.root / "ours") as fd:
        fallocate(fd, PUNCH_HOLE, 0, END * KIB)
    lab.verify(mount)
    assert image.inode_field("ours", "Blockcount") == "0"

    mount = lab.mount(image)
    (mount.root / "theirs").unlink()
    lab.verify(mount)
    assert free_blocks(image) == empty


def test_limits_are_the_kernels(lab):
    image = lab.image(block=1024, mke2fs=EXT3)

    def probe(path):
        with opened(path) as fd:
            assert os.pwrite(fd, b"ab", END * KIB - 1) == 1
            with fails_with(errno.EFBIG):
                os.ftruncate(fd, END * KIB + 1)
            with fails_with(errno.EOPNOTSUPP):
                fallocate(fd, 0, 0, KIB)

    with lab.kernel(image) as root:
        probe(root / "theirs")
    mount = lab.mount(image)
    probe(mount.root / "ours")
    lab.verify(mount)


def test_a_table_that_points_nowhere_is_freed_with_its_file(lab):
    image = lab.image(block=1024, mke2fs=EXT3)
    empty = free_blocks(image)
    with lab.kernel(image) as root, opened(root / "file") as fd:
        os.pwrite(fd, b"x", SINGLE * KIB)
    table = int(image.inode_field("file", r"IND\)").rstrip(","))
    image.write(table * KIB, bytes(KIB))
    run("e2fsck", "-fy", image, check=False)
    mount = lab.mount(image)
    (mount.root / "file").unlink()
    lab.verify(mount)
    assert free_blocks(image) == empty


@pytest.mark.parametrize("target", ["itself", "the superblock", "beyond the end"])
def test_a_bad_pointer_is_damage(lab, target):
    image = lab.image(block=1024, mke2fs=EXT3)
    with lab.kernel(image) as root, opened(root / "file") as fd:
        os.pwrite(fd, b"x", DOUBLE * KIB)
    table = int(image.inode_field("file", r"DIND\)").rstrip(","))
    pblk = {"itself": table, "the superblock": 1, "beyond the end": 1 << 30}[target]
    image.write(table * KIB, pblk.to_bytes(4, "little"))
    mount = lab.mount(image, "ro")
    with opened(mount.root / "file", os.O_RDONLY) as fd, fails_with(errno.EUCLEAN, errno.EIO):
        os.pread(fd, 1, DOUBLE * KIB)
    assert "indirect blocks" in mount.log()


def test_old_files_stay_as_they_are_beside_extents(lab):
    image = lab.image(block=1024, mke2fs=EXT3)
    with lab.kernel(image) as root:
        samples.populate(root / "old")
    run("tune2fs", "-O", "extent", image)
    mount = lab.mount(image)
    with (mount.root / "old/size-102400").open("ab") as file:
        file.write(noise(MIB))
    samples.create_all(mount.root / "old/indexed", map(str, range(500)))
    (mount.root / "new").write_bytes(noise(MIB))
    lab.verify(mount)
    assert int(image.inode_field("old/size-102400", "Flags"), 16) == 0
    assert sum(extent.length for extent in image.extents("new")) == MIB // KIB


def test_scattered_writes_that_were_accepted_fit_on_a_full_disk(lab):
    mount = lab.mount(lab.image(8 * MIB, block=1024, mke2fs=[*EXT3, "-m0"]), "commit=600")
    places = [
        (TRIPLE + 256**2 * (number % 250) + 256 * (number // 250)) * KIB for number in range(8000)
    ]
    with opened(mount.root / "file") as fd:
        with fails_with(errno.ENOSPC):
            for written, place in enumerate(places):  # noqa: B007 - used after the failure
                os.pwrite(fd, b"x", place)
        os.fsync(fd)
    mount.unmount()
    mount.source.assert_clean()
    with lab.kernel(mount.source, "ro") as root, opened(root / "file", os.O_RDONLY) as fd:
        assert b"".join(os.pread(fd, 1, place) for place in places[:written]) == b"x" * written


@pytest.mark.parametrize("mke2fs", ["-t ext2", "-O ^has_journal"])
def test_without_a_journal_a_crash_shows_and_spares_what_was_synced(lab, mke2fs):
    image = lab.image(mke2fs=mke2fs.split(), garbage=True)
    mount = lab.mount(image, "commit=600")
    (mount.root / "folder").mkdir()
    with opened_across_crash(mount.root / "folder/file") as fd:
        os.write(fd, noise(MIB))
        os.fsync(fd)
        mount.crash()
    mount = lab.mount(image)
    assert_holds(mount.root / "folder/file", noise(MIB))
    mount.unmount()
    assert "not cleanly unmounted" in mount.log()
    assert image.header()["Filesystem state"] == "not clean"
    run("e2fsck", "-fn", image)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "folder/file", noise(MIB))


def test_data_journal_needs_a_journal(lab):
    assert "no journal" in lab.refusal(lab.image(mke2fs=["-t", "ext2"]), "-o", "data=journal")


def test_an_old_journal_gets_its_features_back_after_a_crash_too(lab):
    image = lab.image(16 * MIB, block=1024, mke2fs=EXT3)
    mount = lab.mount(image, "commit=600")
    (mount.root / "file").touch()
    mount.crash()
    assert "async" in image.header()["Journal features"]
    lab.mount(image).unmount()
    features = image.header()["Journal features"]
    assert "async" not in features
    assert "checksum" not in features


def test_a_journal_larger_than_its_volume_is_refused_at_once(lab):
    image = lab.image(16 * MIB, block=1024, mke2fs=EXT3)
    # Three tables, each naming the one before over and over, map any size.
    levels = {15001: "IND", 15002: "DIND", 15003: "TIND"}
    for pblk in levels:
        image.write(pblk * KIB, (pblk - 1).to_bytes(4, "little") * 256)
    tables = (f"sif <8> block[{level}] {pblk}" for pblk, level in levels.items())
    image.debugfs(*tables, f"sif <8> size {END * KIB}", write=True)
    assert "cannot be a journal" in lab.refusal(image)
