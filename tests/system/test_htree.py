"""Indexed directories: made, split, searched and listed."""

import ctypes
import errno
import os
import random
from contextlib import suppress

import pytest

from harness import samples
from harness.calls import fails_with, opened, read_entries
from harness.host import AIOSCTL, MIB, run


def assert_finds_exactly(folder, names):
    # Look up before listing, which would fill the kernel's cache of names.
    for name in names:
        os.lstat(folder / name)
    for name in names[::20]:
        for near_miss in (name[:-1], name + "x"):
            with fails_with(errno.ENOENT):
                os.lstat(folder / near_miss)
    assert sorted(os.listdir(folder)) == sorted(names)


@pytest.mark.parametrize(
    ("block_size", "count", "levels"), [(4096, 10, 0), (4096, 500, 1), (1024, 2500, 2)]
)
def test_an_index_is_built_and_emptied(lab, block_size, count, levels):
    image = lab.image(block=block_size)
    names = samples.long_names(count)
    mount = lab.mount(image)
    samples.create_all(mount.root / "folder", names)
    mount.remount()
    assert_finds_exactly(mount.root / "folder", names)
    lab.verify(mount)
    assert image.htree_levels("folder") == levels

    mount = lab.mount(image)
    random.Random(1).shuffle(names)
    for name in names[1:]:
        (mount.root / "folder" / name).unlink()
    with fails_with(errno.ENOTEMPTY):
        (mount.root / "folder").rmdir()
    (mount.root / "folder" / names[0]).unlink()
    (mount.root / "folder").rmdir()
    lab.verify(mount)


@pytest.mark.parametrize("algorithm", ["legacy", "half_md4", "tea"])
@pytest.mark.parametrize("signedness", [1, 2], ids=["signed", "unsigned"])
def test_we_and_the_kernel_extend_each_others_index(lab, algorithm, signedness):
    image = lab.image(block=1024)
    image.debugfs(f"ssv def_hash_version {algorithm}", f"ssv flags {signedness}", write=True)
    # Only bytes above 127 tell the signed hash from the unsigned.
    names = [f"größe-{number:04}-ÿ" * 4 for number in range(900)]
    with lab.kernel(image) as root:
        samples.create_all(root / "theirs", names[:450])
    mount = lab.mount(image)
    assert_finds_exactly(mount.root / "theirs", names[:450])
    samples.create_all(mount.root / "theirs", names[450:])
    samples.create_all(mount.root / "ours", names[:450])
    lab.verify(mount)
    with lab.kernel(image) as root:
        samples.create_all(root / "ours", names[450:])
        assert_finds_exactly(root / "ours", names)
        assert_finds_exactly(root / "theirs", names)


def names_that_collide_in_pairs():
    """Search with e2fsprogs' own half_md4 and its default seed."""
    dirhash = ctypes.CDLL("libext2fs.so.2").ext2fs_dirhash
    major, minor = ctypes.c_uint32(), ctypes.c_uint32()
    results = ctypes.byref(major), ctypes.byref(minor)
    first_with, names = {}, []
    for name in samples.long_names(350_000, 250):
        assert dirhash(1, name.encode(), len(name), None, *results) == 0
        if first_with.setdefault(major.value, name) != name:
            names += [first_with[major.value], name]
    # Added pair by pair, they would never be parted.
    return names[::2] + names[1::2]


def test_names_with_equal_hashes_on_both_sides_of_a_split(lab):
    image = lab.image(block=1024)
    image.debugfs("ssv def_hash_version half_md4", "ssv hash_seed null", write=True)
    names = names_that_collide_in_pairs()
    with lab.kernel(image) as root:
        samples.create_all(root / "theirs", names)
    # This is how debugfs marks a leaf that continues the hash of the one before.
    assert "(**)" in image.debugfs("htree theirs")
    mount = lab.mount(image)
    samples.create_all(mount.root / "ours", names)
    mount.remount()
    for folder in ("theirs", "ours"):
        assert_finds_exactly(mount.root / folder, names)
    lab.verify(mount)


def test_a_lookup_reads_only_its_path_through_the_index(lab):
    image = lab.image(block=1024)
    names = samples.long_names(4000)
    with lab.kernel(image) as root:
        samples.create_all(root / "folder", names)
    mount = lab.mount(image, "ro")
    size = (mount.root / "folder").stat().st_size
    before = mount.counters()["device_read_bytes"]
    assert not (mount.root / "folder/absent").exists()
    assert 0 < mount.counters()["device_read_bytes"] - before < size // 10
    mount.unmount()


def test_directories_as_e2fsprogs_leaves_them(lab):
    """mke2fs -d makes long unindexed directories, and e2fsck -D packs an index tightly."""
    names = samples.long_names(600)
    seed = lab.new_folder("seed")
    samples.create_all(seed / "folder", names[:200])
    image = lab.image(64 * MIB, block=1024, mke2fs=["-d", seed])
    assert image.htree_levels("folder") == 0
    for end in (400, 600):
        mount = lab.mount(image)
        assert_finds_exactly(mount.root / "folder", names[: end - 200])
        samples.create_all(mount.root / "folder", names[end - 200 : end])
        lab.verify(mount)
        assert run("e2fsck", "-fyD", image, check=False).returncode in (0, 1)
        assert image.htree_levels("folder") > 0


@pytest.mark.parametrize("count", [8, 300])
def test_a_listing_survives_splits_under_it(root, count):
    """Entries that exist throughout appear exactly once, even as the directory gains an index."""
    stable = [f"stable-{number}" for number in range(count)]
    samples.create_all(root / "folder", stable)
    extra = samples.long_names(400)
    seen = []
    with opened(root / "folder", os.O_RDONLY) as fd:
        while entries := read_entries(fd, 256):
            seen += [name for name, _ in entries]
            samples.create_all(root / "folder", extra[:40])
            del extra[:40]
    assert len(seen) == len(set(seen))
    assert set(stable) <= set(seen)


def test_cookies_resume_a_listing_after_a_remount(volume, root):
    samples.create_all(root / "folder", samples.long_names(200))
    listing = []
    with opened(root / "folder", os.O_RDONLY) as fd:
        while entries := read_entries(fd, 4096):
            listing += entries
    assert len(listing) == 202
    volume.remount()
    with opened(root / "folder", os.O_RDONLY) as fd:
        for index in (150, 0, 77, 1, 200):
            os.lseek(fd, listing[index][1], os.SEEK_SET)
            assert read_entries(fd, 4096)[0] == listing[index + 1]


def test_removing_entries_as_they_are_listed_misses_none(root):
    samples.create_all(root / "folder", samples.long_names(400))
    with os.scandir(root / "folder") as entries:
        for entry in entries:
            os.unlink(entry.path)
    assert os.listdir(root / "folder") == []


def test_more_subdirectories_than_a_link_count_holds(lab):
    image = lab.image(160 * MIB, block=1024, mke2fs=["-N", 70_000])
    with lab.kernel(image) as root:
        (root / "folder").mkdir()
        for number in range(64_997):
            os.mkdir(f"{root}/folder/{number}")
    mount = lab.mount(image)
    assert (mount.root / "folder").stat().st_nlink == 64_999
    for name in "abc":
        (mount.root / "folder" / name).mkdir()
    assert (mount.root / "folder").stat().st_nlink == 1
    mount.unmount()
    image.assert_clean()


def test_splitting_a_leaf_of_misplaced_names_aborts_nothing(lab):
    image = lab.image()
    names = samples.long_names(1200)
    with lab.kernel(image) as root:
        samples.create_all(root / "folder", names[:400])
    image.debugfs("ssv hash_seed 01234567-89ab-cdef-0123-456789abcdef", write=True)
    mount = lab.mount(image, "errors=continue")
    for name in names[400:]:
        with suppress(OSError):
            (mount.root / "folder" / name).touch()
    assert "its index does not match its names" in mount.log()
    (mount.root / "other").write_text("kept")
    run(AIOSCTL, "umount", mount.root)
    assert "kept" in image.debugfs("cat other")
