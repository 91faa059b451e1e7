"""Multiple mount protection. To the protocol, each loop device over one file is another host."""

import errno
import os
import signal
import struct
import time

import pytest

from harness.calls import assert_holds, fails_with
from harness.host import AIOSCTL, run, wait_until

CLEAN, CHECKING = 0xFF4D4D50, 0xE24D4D50
WAIT_S = 11


@pytest.fixture
def image(lab):
    mke2fs = ["-E", "mmp_update_interval=1"]
    return lab.image(features="mmp,^metadata_csum", mke2fs=mke2fs)


def number_at(image):
    return int(image.header()["MMP block number"]) * 4096 + 4


def number(image):
    return struct.unpack("<I", image.read(number_at(image), 4))[0]


def test_the_number_changes_while_mounted_and_is_then_cleared(lab):
    image = lab.image(features="mmp", mke2fs=["-E", "mmp_update_interval=1"])
    mount = lab.mount(image, "ro")
    assert number(image) == CLEAN
    mount.make_writable()
    first = number(image)
    assert first != CLEAN
    wait_until(lambda: number(image) != first, "a heartbeat")
    (mount.root / "file").write_bytes(b"written")
    lab.verify(mount)
    assert number(image) == CLEAN


def test_the_kernel_and_aiosfs_keep_each_other_out(lab, image):
    ours, theirs = lab.loop(image), lab.loop(image)
    mount = lab.mount(ours)
    assert run("mount", "-t", "ext4", theirs, lab.new_folder(), check=False).returncode != 0
    (mount.root / "file").write_bytes(b"ours")
    mount.unmount()
    with lab.kernel(theirs) as root:
        assert f"in use on {os.uname().nodename}" in lab.refusal(ours)
        assert_holds(root / "file", b"ours")
    image.assert_clean()


def test_a_host_that_stalled_is_taken_over_and_writes_no_more(lab, image):
    stalled = lab.mount(lab.loop(image), "commit=600")
    (stalled.root / "synced").write_bytes(b"kept")
    run(AIOSCTL, "sync", stalled.root)
    (stalled.root / "pending").write_bytes(b"never written")
    os.kill(stalled.pid, signal.SIGSTOP)
    began = time.monotonic()
    successor = lab.mount(lab.loop(image))
    assert time.monotonic() - began >= 2 * WAIT_S
    (successor.root / "new").write_bytes(b"the successor's")
    successor.unmount()

    before = image.digest()
    os.kill(stalled.pid, signal.SIGCONT)
    with fails_with(errno.EROFS, errno.EIO):
        (stalled.root / "late").touch()
        os.fsync(os.open(stalled.root, os.O_RDONLY))
    assert "another host" in stalled.log()
    stalled.crash()
    assert image.digest() == before
    image.assert_clean()


def test_a_stall_without_a_rival_costs_nothing(lab, image):
    mount = lab.mount_on("device", image)
    with mount.paused():
        time.sleep(WAIT_S + 1)
    (mount.root / "file").write_bytes(b"written")
    lab.verify(mount)


def test_a_check_in_progress_and_a_damaged_block(lab, image):
    at = number_at(image)
    image.write(at, struct.pack("<I", CHECKING))
    assert "clear_mmp" in lab.refusal(image)
    image.flip(at - 4)
    assert "damaged" in lab.refusal(image)
    lab.mount(image, "ro").unmount()


def test_two_clients_of_an_nfs_server_keep_each_other_out(lab, guest):
    """Each has a cache of its own, and they share no locks. The second has cached a free volume."""
    script = """
        mount -t tmpfs none "$mnt"
        mke2fs -q -t ext4 -O mmp -E mmp_update_interval=1 "$mnt/image" 16M
        export_over_nfs
        here=127.0.0.1 apart=nosharecache,nocto,actimeo=600,local_lock=all
        for client in first second; do
            mkdir -p /run/$client/{nfs,mnt}
            busybox mount -t nfs4 $here:/ /run/$client/nfs \
                -o vers=4.1,addr=$here,clientaddr=$here,$apart
        done
        cat /run/second/nfs/image >/dev/null
        "$BUILD/aiosfs" /run/first/nfs/image /run/first/mnt
        refused second "$BUILD/aiosfs" /run/second/nfs/image /run/second/mnt
        echo kept >/run/first/mnt/file
        "$BUILD/aiosctl" umount /run/first/mnt
        "$BUILD/aiosfs" /run/second/nfs/image /run/second/mnt
        cp /run/second/mnt/file .
        "$BUILD/aiosctl" umount /run/second/mnt
        e2fsck -fn "$mnt/image"
        umount /run/*/nfs
        stop_nfs_server
    """
    guest.run(lab.image(), script)
    assert "it is in use on" in guest.text("second")
    assert guest.text("file") == "kept\n"
