"""The filesystem under an image runs out of space: errors, and never a false success."""

import errno
import os

import pytest

from harness.calls import assert_holds, fails_with, fsync_path, noise
from harness.host import AIOSCTL, MIB, run
from harness.image import Image


def write_synced_until_it_fails(root, synced):
    for number in range(100):
        path = root / f"file{number}"
        path.write_bytes(noise(MIB, number))
        fsync_path(path)
        synced.append(number)


@pytest.mark.parametrize("backend", ["sync", "uring"])
def test_what_fsync_promised_survives_a_full_host(lab, backend):
    host = lab.new_folder("host")
    run("mount", "-t", "tmpfs", "-o", "size=16m", "host", host)
    image = Image.make(host / "sparse", 128 * MIB)
    mount = lab.mount(image, f"backend={backend}")
    synced = []
    # EROFS if a checkpoint in the background met the full host first.
    with fails_with(errno.EIO, errno.EROFS):
        write_synced_until_it_fails(mount.root, synced)
    assert len(synced) > 5
    with fails_with(errno.EROFS):
        os.mkdir(mount.root / "after")
    assert "No space left on device" in mount.log()
    assert run(AIOSCTL, "umount", mount.root, check=False).returncode == 1
    assert mount.wait() == 32

    run("mount", "-o", "remount,size=256m", host)
    assert "error" in image.header()["Filesystem state"]
    with lab.kernel(image) as root:
        for number in synced:
            assert_holds(root / f"file{number}", noise(MIB, number))
    assert run("e2fsck", "-fn", image, check=False).returncode == 0


def test_a_truncation_that_fails_half_way_leaves_the_kernel_no_old_size(lab):
    host = lab.new_folder("host")
    run("mount", "-t", "tmpfs", "-o", "size=16m", "host", host)
    mount = lab.mount(Image.make(host / "sparse", 128 * MIB), "commit=600")
    path = mount.root / "file"
    path.write_bytes(noise(MIB))
    fsync_path(path)
    with fails_with(errno.ENOSPC):
        (host / "filler").write_bytes(bytes(16 * MIB))
    assert path.stat().st_size == MIB
    with fails_with(errno.EIO):
        os.truncate(path, 5000)
    cached = path.stat().st_size
    assert cached == int(run("stat", "--cached=never", "--format=%s", path).stdout)
