"""What Linux can read of a damaged volume, `ro` reads, through a backup superblock if need be."""

import json
import re

import pytest

from harness import samples, tree
from harness.calls import assert_holds, noise
from harness.host import AIOSCTL, KIB, MIB, mounts, run, wait_until

BLOCK = 4096


def filled(lab, size=20 * MIB, block=BLOCK, mke2fs="-g 2048 -N 96", features=None):
    """An image whose files reach past group 0, and what they are."""
    image = lab.image(size, block=block, mke2fs=mke2fs.split(), features=features)
    with lab.kernel(image) as root:
        samples.create_all(root / "folder", samples.long_names(40))
        (root / "file").write_bytes(noise(MIB))
    return image, lab.kernel_snapshot(image)


def assert_reads(lab, source, expected, options):
    mount = lab.mount(source, options)
    tree.assert_same(expected, tree.snapshot(mount.root), "aiosfs against the sound volume")
    run(AIOSCTL, "umount", mount.root)
    assert mount.wait() == 0
    return mount.log()


def probe(image, *options):
    return json.loads(run(AIOSCTL, "probe", image, "--json", *options).stdout)


def in_group(number, change):
    return [f"set_bg {number} {change}", f"set_bg {number} checksum calc"]


WRONG_COUNTS = {
    "free blocks": in_group(2, "free_blocks_count 2000"),
    "free inodes": in_group(2, "free_inodes_count 2000"),
    "unused inodes": in_group(2, "itable_unused 2000"),
}
ONLY_READABLE = {
    "descriptor checksum": ["set_bg 1 checksum 7"],
    "first group uninitialised": in_group(0, "flags 3"),
    "later revision": ["ssv rev_level 2"],
    "unknown read-only feature": ["feature FEATURE_R30"],
    "snapshot bitmap": ["feature FEATURE_C8"],
}


@pytest.mark.parametrize("fault", [*WRONG_COUNTS, *ONLY_READABLE])
def test_ro_reads_what_linux_reads(lab, fault):
    image, expected = filled(lab)
    image.debugfs(*{**WRONG_COUNTS, **ONLY_READABLE}[fault], write=True)
    before = image.digest()
    assert_reads(lab, image, expected, "ro")
    assert probe(image)["writable"] == (fault in WRONG_COUNTS)
    if fault in ONLY_READABLE:
        assert "-o ro" in lab.refusal(image, "-o", "rw")
    assert image.digest() == before
    tree.assert_same(expected, lab.kernel_snapshot(image), "the kernel")


def test_ro_reads_beside_structures_that_overlap(lab):
    image, expected = filled(lab)
    image.debugfs(*in_group(1, "block_bitmap 1"), write=True)
    assert "share block 1" in assert_reads(lab, image, expected, "ro")
    assert "-o ro" in lab.refusal(image)
    with lab.kernel(image, "ro,noblock_validity") as root:
        tree.assert_same(expected, tree.snapshot(root), "the kernel")


@pytest.mark.parametrize("fault", WRONG_COUNTS)
def test_a_group_with_an_impossible_count_is_left_out_of_writing(lab, medium, fault):
    image, _ = filled(lab)
    image.debugfs(*WRONG_COUNTS[fault], write=True)
    assert "e2fsck" in probe(image)["state"]
    mount = lab.mount_on(medium, image)
    accepted = samples.fill(mount.root / "filler")
    assert len(accepted) > 4 * MIB
    mount.unmount()
    assert "impossible free count" in mount.log()
    assert run("e2fsck", "-fy", image, check=False).returncode in (0, 1)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "filler", accepted)


def journal_offset(image):
    return image.extents("<8>")[0].pblk * BLOCK


def test_norecovery_does_without_a_damaged_journal(lab):
    image, expected = filled(lab)
    image.write(journal_offset(image), bytes(BLOCK))
    assert "ro,norecovery" in lab.refusal(image, "-o", "ro")
    assert_reads(lab, image, expected, "ro,norecovery")
    with lab.kernel(image, "ro,norecovery") as root:
        tree.assert_same(expected, tree.snapshot(root), "the kernel")


def crashed(lab):
    """An image with a file that only its journal has."""
    image, _ = filled(lab)
    mount = lab.mount(image, "commit=600")
    (mount.root / "late").write_bytes(b"late")
    mount.crash()
    assert image.needs_recovery()
    return image


def as_linux_recovers(lab, image):
    with lab.kernel(image.copy("twin")) as root:
        return tree.snapshot(root)


def test_ro_ignores_the_log_of_a_volume_that_is_marked_clean(lab):
    image = crashed(lab)
    image.debugfs("feature -needs_recovery", write=True)
    assert "-o ro" in lab.refusal(image)
    assert_reads(lab, image, as_linux_recovers(lab, image), "ro")


def test_an_external_journal_is_needed_only_for_a_replay(lab):
    image, expected = filled(lab)
    image.debugfs("ssv journal_inum 0", "ssv journal_dev 0x7ff", write=True)
    assert "external journal" in assert_reads(lab, image, expected, "")
    image.debugfs("feature needs_recovery", write=True)
    assert "ro,norecovery" in lab.refusal(image, "-o", "ro")
    assert_reads(lab, image, expected, "ro,norecovery")


def advised_backup(lab, source, *arguments):
    message = lab.refusal(source, *arguments)
    assert "mke2fs" not in message
    return re.search(r"-o (ro,sb=\d+)$", message.strip())[1]


@pytest.mark.parametrize(
    ("block", "size", "mke2fs", "kib"),
    [
        (1024, 20 * MIB, "", 8193),
        (2048, 40 * MIB, "-t ext2", 32768),
        (4096, 160 * MIB, "-J size=4", 131072),
        (4096, 20 * MIB, "-g 1000", 4000),
        (4096, 20 * MIB, "-g 1024 -O meta_bg,^resize_inode", 4096),
        (4096, 2200 * MIB, "-O bigalloc -J size=4 -N 1000", 2097152),
    ],
)
def test_a_lost_first_superblock(lab, block, size, mke2fs, kib):
    image, expected = filled(lab, size, block, mke2fs)
    image.write(KIB, bytes(KIB))
    advice = advised_backup(lab, image)
    assert advice == f"ro,sb={kib}"
    assert advice in run(AIOSCTL, "probe", image, check=False).stderr
    assert not probe(image, "-o", advice)["writable"]
    with lab.kernel(image.copy("twin"), advice) as root:
        tree.assert_same(expected, tree.snapshot(root), "the kernel")

    # The first descriptors too, and with the signature of something else.
    image.write(0, b"QFI\xfb".ljust(max(2 * block, 3 * KIB), b"\0"))
    before = image.digest()
    assert_reads(lab, image, expected, advice)
    assert image.digest() == before


@pytest.mark.parametrize(
    "offset",
    [KIB + 0x78, BLOCK + 0x0B, BLOCK + 0x0C],
    ids=["superblock", "inode table's place", "descriptor checksum"],
)
def test_other_damage_points_to_the_backup(lab, medium, offset):
    image, expected = filled(lab)
    image.flip(offset)
    source = lab.loop(image) if medium == "device" else image
    assert_reads(lab, source, expected, advised_backup(lab, source))


def test_a_damaged_backup_is_passed_over(lab):
    image, expected = filled(lab, mke2fs="-g 1024")
    image.write(KIB, bytes(KIB))
    image.flip(1024 * BLOCK + 0x78)
    assert advised_backup(lab, image) == advised_backup(lab, image, "-o", "sb=4096")
    assert_reads(lab, image, expected, advised_backup(lab, image))


def test_no_backup_is_promised_where_there_is_none(lab):
    image = lab.image(8 * MIB)
    image.write(KIB, bytes(KIB))
    assert "sb=" not in lab.refusal(image)


def test_a_backup_is_only_read(lab):
    image, expected = filled(lab)
    before = image.digest()
    assert "read-only" in assert_reads(lab, image, expected, "sb=8192")
    assert "-o ro" in lab.refusal(image, "-o", "rw,sb=8192")
    mount = lab.mount(image, "ro,sb=8192")
    run("mount", "-i", "-o", "remount,rw", mount.root)
    assert run("touch", mount.root / "new", check=False).returncode != 0
    # The daemon keeps the mount busy while it sets it back.
    wait_until(lambda: "ro" in mounts()[mount.root]["options"], "the mount to say ro again")
    assert run(AIOSCTL, "writable", mount.root, check=False).returncode == 1
    mount.unmount()
    assert "backup superblock" in mount.log()
    assert image.digest() == before

    mount = lab.mount(image, "rw,sb=1")
    (mount.root / "new").touch()
    lab.verify(mount)


@pytest.mark.parametrize("kib", [2048, 8193, 4_000_000_000])
def test_a_wrong_place_is_corrected(lab, kib):
    image = lab.image(20 * MIB, mke2fs=["-g", 2048])
    assert advised_backup(lab, image, "-o", f"sb={kib}") == "ro,sb=8192"


def test_the_journal_is_replayed_under_a_backup(lab):
    image = crashed(lab)
    expected = as_linux_recovers(lab, image)
    assert "./late" in expected
    image.write(KIB, bytes(KIB))
    assert_reads(lab, image, expected, advised_backup(lab, image))
