"""Every layout that mke2fs makes can be read, written and handed back."""

import errno
import os

import pytest

from harness import host, samples
from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import GIB, MIB, run


def assert_round_trip(lab, image):
    with lab.kernel(image) as root:
        samples.populate(root / "theirs")
        samples.populate(root / "doomed")
    features = image.header()["Filesystem features"]
    mount = lab.mount(image)
    run("rm", "-r", mount.root / "doomed")
    samples.populate(mount.root / "ours")
    lab.verify(mount)
    assert image.header()["Filesystem features"] == features


@pytest.mark.parametrize("block_size", [1024, 2048, 4096])
@pytest.mark.parametrize("orphans", ["^orphan_file", "orphan_file"])
@pytest.mark.parametrize("seed", ["^metadata_csum_seed", "metadata_csum_seed"])
def test_block_sizes_and_features(lab, block_size, orphans, seed):
    image = lab.image(block=block_size, features=f"{orphans},{seed}", garbage=True)
    assert_round_trip(lab, image)


@pytest.mark.parametrize(
    "mke2fs",
    ["-I 128", "-I 512", "-G 2 -g 1024", "-O ^flex_bg -g 2048", "-O ^64bit"],
)
def test_other_geometries(lab, mke2fs):
    assert_round_trip(lab, lab.image(61 * MIB + 12288, mke2fs=mke2fs.split(), garbage=True))


@pytest.mark.parametrize(
    "mke2fs",
    [
        "-t ext2 -b 1024",
        "-t ext3 -b 4096",
        "-t ext3 -b 2048 -I 128 -O ^dir_index,^sparse_super,^resize_inode -g 2048",
        "-O ^extent,^64bit -b 1024",
        "-O ^has_journal",
        "-O ^metadata_csum,uninit_bg -g 1024",
        "-O ^metadata_csum,uninit_bg,^64bit -g 1024",
        "-O meta_bg,^resize_inode -b 1024 -g 512",
        "-O meta_bg,^resize_inode,^flex_bg,^sparse_super -b 1024 -g 1024 -E desc_size=256",
        "-O sparse_super2 -g 1024",
        "-O large_dir,stable_inodes,fast_commit",
        "-O inline_data",
        "-t ext2 -O inline_data -I 1024 -b 1024",
        "-E desc_size=1024 -g 1024",
    ],
)
def test_other_features(lab, mke2fs):
    # A second -E would replace the one that keeps the garbage.
    image = lab.image(mke2fs=mke2fs.split(), garbage="-E" not in mke2fs)
    assert_round_trip(lab, image)


BARE = ["-t ext2 -r 0", "-t ext2 -O none", "-t ext3 -O none,has_journal"]


def features_of(image):
    header = image.header()
    keys = ("Filesystem features", "Filesystem revision #", "Inode size", "Filesystem flags")
    return [header.get(key) for key in keys]


@pytest.mark.parametrize("mke2fs", BARE)
def test_volumes_gain_no_feature_that_they_do_not_need(lab, mke2fs):
    image = lab.image(block=1024, mke2fs=mke2fs.split())
    before = features_of(image), image.header().get("Journal features")
    mount = lab.mount(image)
    samples.populate(mount.root / "ours", plain=True)
    with fails_with(errno.ENOSPC):
        os.setxattr(mount.root, "user.note", bytes(2000))
    with opened(mount.root / "largest small file") as fd:
        os.pwrite(fd, b"a", 2 * GIB - 2)
    lab.verify(mount)
    assert (features_of(image), image.header().get("Journal features")) == before


NEEDS = {
    "xattr": "setfattr -n user.note -v text file",
    "acl": "setfacl -m u:7:r file",
    "write": "echo x | dd of=file bs=1 count=1 seek=2147483647",
    "truncate": "truncate -s 3G file",
}


def assert_gains_like_kernel(lab, image, command, medium="image"):
    twin = image.copy("twin")
    before = features_of(image)
    with lab.kernel(twin) as root:
        run("sh", "-c", f"touch file; {command}", cwd=root)
    mount = lab.mount_on(medium, image)
    run("sh", "-c", f"touch file; {command}", cwd=mount.root)
    # Our own change of the superblock must not look like another writer's at the next wake.
    run(host.AIOSCTL, "sync", mount.root)
    (mount.root / "later").touch()
    lab.verify(mount)
    assert features_of(image) == features_of(twin) != before


@pytest.mark.parametrize("need", NEEDS)
@pytest.mark.parametrize("mke2fs", BARE)
def test_a_feature_is_turned_on_when_first_needed(lab, mke2fs, need):
    assert_gains_like_kernel(lab, lab.image(8 * MIB, mke2fs=mke2fs.split()), NEEDS[need])


def without_features_on_demand(lab):
    image = lab.image(8 * MIB, features="^resize_inode")
    image.debugfs("feature -ext_attr -large_file", write=True)
    return image


@pytest.mark.parametrize("command", [*NEEDS.values(), "fallocate -o 3G -l 1 file"])
def test_a_feature_is_turned_on_under_checksums(lab, command):
    assert_gains_like_kernel(lab, without_features_on_demand(lab), command, "device")


def test_a_feature_is_in_the_log_with_what_needs_it(lab):
    image = without_features_on_demand(lab)
    mount = lab.mount(image, "commit=600")
    run("sh", "-c", f"touch file; {NEEDS['acl']}; {NEEDS['truncate']}", cwd=mount.root)
    mount.crash()
    with lab.kernel(image) as root:
        assert (root / "file").stat().st_size == 3 * GIB
    assert {"ext_attr", "large_file"} <= set(image.header()["Filesystem features"].split())
    image.assert_clean()


def test_a_volume_from_busybox(lab):
    image = lab.image(32 * MIB)
    run("busybox", "mke2fs", "-F", image)
    mount = lab.mount(image)
    samples.populate(mount.root / "ours")
    lab.verify(mount)


def test_the_kind_of_hash_is_recorded_if_the_volume_does_not_say(lab):
    image = lab.image(8 * MIB)
    image.debugfs("ssv flags 0", write=True)
    mount = lab.mount(image)
    samples.create_all(mount.root / "names", (f"öurs{number}ÿ" for number in range(500)))
    lab.verify(mount)
    assert "signed_directory_hash" in image.header()["Filesystem flags"]


@pytest.mark.parametrize(
    ("block_size", "mke2fs"), [(8192, "-t ext2"), (16384, ""), (65536, ""), (65536, "-t ext3")]
)
def test_large_blocks(lab, block_size, mke2fs):
    """Scenario 20. Where the kernel cannot mount these, e2fsprogs is the oracle."""
    image = lab.image(512 * MIB, block=block_size, mke2fs=[*mke2fs.split(), "-N", 8000])
    mount = lab.mount(image, "cache_size=8M")
    samples.populate(mount.root / "ours")
    names = samples.long_names(3000, 40)
    samples.create_all(mount.root / "many", names)
    # An empty block of 64 KiB has an entry too long for its length field.
    run("rm", "-r", *(mount.root / "ours/indexed").iterdir())
    mount.remount()
    assert sorted(os.listdir(mount.root / "many")) == names
    mount.unmount()
    image.assert_clean()
    copy = lab.new_path("copy")
    image.debugfs(f"dump ours/size-3145733 {copy}")
    assert_holds(copy, noise(3145733, 3145733))
    if host.kernel_mounts_large_blocks():
        lab.assert_reads_like_kernel(image)


@pytest.mark.parametrize("algorithm", ["legacy", "half_md4", "tea"])
@pytest.mark.parametrize("flags", [1, 2], ids=["signed", "unsigned"])
def test_every_directory_hash(lab, algorithm, flags):
    image = lab.image(16 * MIB, block=1024, mke2fs=["-t", "ext3"])
    image.debugfs(f"ssv def_hash_version {algorithm}", f"ssv flags {flags}", write=True)
    with lab.kernel(image) as root:
        samples.create_all(root / "names", (f"thëirs{number}ÿ" for number in range(300)))
    mount = lab.mount(image)
    samples.create_all(mount.root / "names", (f"öurs{number}ÿ" for number in range(300)))
    lab.verify(mount)


def test_large_dir_allows_a_third_level(lab):
    image = lab.image(128 * MIB, block=1024, features="large_dir", mke2fs=["-N", 64])
    mount = lab.mount(image)
    (mount.root / "folder").mkdir()
    (mount.root / "file").touch()
    names = samples.long_names(36_000, 255)
    with opened(mount.root / "folder", os.O_RDONLY) as folder:
        for name in names:
            os.link(mount.root / "file", name, dst_dir_fd=folder)
    assert sorted(os.listdir(mount.root / "folder")) == names
    mount.unmount()
    image.assert_clean()
    assert image.htree_levels("folder") == 3
    with lab.kernel(image, "ro") as root:
        assert all((root / "folder" / name).exists() for name in names[::50])


def test_a_volume_that_grew_into_meta_bg(lab):
    image = lab.image(16 * MIB, block=1024, features="^resize_inode", mke2fs=["-g", 1024])
    image.debugfs("feature meta_bg", "ssv first_meta_bg 1", write=True)
    run("resize2fs", "-f", image, "64M")
    image.assert_clean()
    assert_round_trip(lab, image)


def test_the_checksum_seed_outlives_a_change_of_uuid(lab):
    image = lab.image(features="metadata_csum_seed")
    run("tune2fs", "-U", "random", image)
    assert_round_trip(lab, image)


@pytest.mark.parametrize("block_size", [1024, 4096])
@pytest.mark.parametrize(
    "features", ["metadata_csum", "^metadata_csum,uninit_bg,meta_bg,^resize_inode"]
)
def test_uninitialised_groups_come_into_use(lab, block_size, features):
    """Scenario 7."""

    def uninitialised(flag):
        return sum(flag in group for group in image.groups())

    geometry = ["-g", 4 * MIB // block_size, "-N", 1024, "-G", 4]
    image = lab.image(128 * MIB, block=block_size, features=features, mke2fs=geometry, garbage=True)
    before = {flag: uninitialised(flag) for flag in ("BLOCK_UNINIT", "INODE_UNINIT")}
    data = noise(20 * MIB)

    def grow(folder):
        samples.create_all(folder, map(str, range(200)))
        (folder / "bulk").write_bytes(data)

    for turn in range(2):
        mount = lab.mount(image)
        grow(mount.root / f"ours{turn}")
        lab.verify(mount)
        for flag, count in before.items():
            assert uninitialised(flag) < count
        with lab.kernel(image) as root:
            grow(root / f"theirs{turn}")
        image.assert_clean()


@pytest.mark.parametrize("kind", ["-t ext4 -E lazy_itable_init=1", "-t ext3 -N 65536"])
def test_a_large_volume_mounts_without_reading_every_bitmap(lab, kind):
    """Scenario 11."""
    image = lab.image(128 * GIB, mke2fs=["-J", "size=16", *kind.split()])
    mount = lab.mount(image, "cache_size=8M")
    assert mount.counters()["device_read_bytes"] < 2 * MIB
    for number in range(40):
        (mount.root / str(number)).mkdir()
        (mount.root / f"{number}/file").write_bytes(noise(10_000, number))
    lab.verify(mount)
