"""Every layout that mke2fs makes for ext4 can be read, written and handed back."""

import pytest

from harness import samples
from harness.calls import noise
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


def test_the_checksum_seed_outlives_a_change_of_uuid(lab):
    image = lab.image(features="metadata_csum_seed")
    run("tune2fs", "-U", "random", image)
    assert_round_trip(lab, image)


@pytest.mark.parametrize("block_size", [1024, 4096])
def test_uninitialised_groups_come_into_use(lab, block_size):
    def uninitialised(flag):
        return sum(flag in group for group in image.groups())

    geometry = ["-g", 4 * MIB // block_size, "-N", 1024, "-G", 4]
    image = lab.image(128 * MIB, block=block_size, mke2fs=geometry, garbage=True)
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


def test_a_large_volume_mounts_without_reading_every_bitmap(lab):
    image = lab.image(128 * GIB, mke2fs=["-J", "size=16", "-E", "lazy_itable_init=1"])
    mount = lab.mount(image, "cache_size=8M")
    assert mount.counters()["device_read_bytes"] < 2 * MIB
    for number in range(40):
        (mount.root / str(number)).mkdir()
        (mount.root / f"{number}/file").write_bytes(noise(10_000, number))
    lab.verify(mount)
