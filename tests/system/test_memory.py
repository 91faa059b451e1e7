"""What bounds the daemon's memory. Sanitizers hide the bytes themselves: see tools/scale-check."""

import os

import pytest

from harness.calls import opened
from harness.host import KIB, MIB, run, wait_until

CACHE_BYTES = 8 * MIB
MOST_INODES = CACHE_BYTES // KIB
FILES = 2 * MOST_INODES


@pytest.fixture
def crowded(lab):
    image = lab.image(128 * MIB, mke2fs=["-N", str(FILES + 100)])
    with lab.kernel(image) as root:
        for number in range(FILES):
            os.mknod(root / str(number))
    return image


def test_the_kernel_is_asked_to_forget_inodes(lab, crowded, transport):
    mount = lab.mount(crowded, f"transport={transport},cache_size={CACHE_BYTES}")
    elsewhere = lab.new_path("elsewhere")
    elsewhere.write_text("mounted")
    run("mount", "--bind", elsewhere, mount.root / "0")
    with opened(mount.root / "1", os.O_PATH) as unlinked:
        (mount.root / "1").unlink()
        assert len(run("find", mount.root, "-size", "0").stdout.split()) == FILES - 2
        wait_until(lambda: mount.stats()["inodes"] <= MOST_INODES, "the kernel to forget")
        assert (
            mount.stats()["inodes"] > MOST_INODES // 4 or not mount.counters()["fuse_pruned_inodes"]
        )
        assert os.fstat(unlinked).st_nlink == 0
    assert (mount.root / "0").read_text() == "mounted"
    run("umount", mount.root / "0")
    mount.unmount()
    crowded.assert_clean()


def test_so_is_a_kernel_that_cannot_prune(crowded, guest):
    guest.run(
        crowded,
        f"""
        mount_volume /dev/nvme0n1 -o cache_size={CACHE_BYTES}
        find $mnt -size 0 | wc -l >found.json
        inodes() {{ "$BUILD/aiosctl" stats $mnt | awk '$1 ~ /^inodes/ {{ print $2 }}'; }}
        until (($(inodes) <= {MOST_INODES})); do
            sleep 0.5
        done
        unmount_volume
        """,
    )
    assert guest.json("found.json") == FILES
    assert guest.json("stats.json")["counters"]["fuse_pruned_inodes"] == 0


@pytest.mark.parametrize(
    ("limit", "options", "cache_bytes"),
    [
        (256 * MIB, "", 64 * MIB),
        (16 * MIB, "", 8 * MIB),
        ("max", "", 128 * MIB),
        (256 * MIB, "cache_size=100M", 100 * MIB),
    ],
)
def test_the_default_cache_fits_the_cgroup(lab, limit, options, cache_bytes):
    # A container's view of its group, in both versions.
    groups = lab.new_folder("cgroup")
    (groups / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (groups / name).write_text(f"{limit}\n")
    run("mount", "--bind", groups, "/sys/fs/cgroup")
    try:
        mount = lab.mount(lab.image(), options)
    finally:
        run("umount", "/sys/fs/cgroup")
    assert mount.stats()["cache_bytes"] == cache_bytes
    mount.unmount()
