"""File handles, as an NFS server or a backup tool keeps them."""

import ctypes
import errno
import os
import struct
import threading

import pytest

from harness.calls import AT_FDCWD, checked, fails_with, libc, opened
from harness.host import MIB


def handle_of(path):
    handle = ctypes.create_string_buffer(struct.pack("I", 128), 136)
    mount_id = ctypes.byref(ctypes.c_int())
    checked(libc.name_to_handle_at(AT_FDCWD, os.fsencode(path), handle, mount_id, 0))
    return handle.raw


def renumbered(handle, number):
    """FUSE's handle is the two halves of the node's number, and its generation."""
    return handle[:8] + struct.pack("II", number >> 32, number & 0xFFFFFFFF) + handle[16:]


def through(root, handle, use, flags=os.O_RDONLY):
    with opened(root, os.O_RDONLY) as mount_fd:
        fd = checked(libc.open_by_handle_at(mount_fd, handle, flags))
    try:
        return use(fd)
    finally:
        os.close(fd)


@pytest.mark.parametrize("options", ["", "ro"])
def test_a_handle_outlives_the_mount_and_a_rename(lab, options):
    mount = lab.mount(lab.image())
    (mount.root / "a/b/c").mkdir(parents=True)
    (mount.root / "a/file").write_bytes(b"kept")
    file, folder, root = (handle_of(mount.root / name) for name in ("a/file", "a/b/c", "."))
    (mount.root / "a").rename(mount.root / "moved")
    mount.options += f",{options}"
    mount.remount()
    assert through(mount.root, file, lambda fd: os.read(fd, 99)) == b"kept"
    path = through(mount.root, folder, lambda fd: os.readlink(f"/proc/self/fd/{fd}"))
    assert path == str(mount.root / "moved/b/c")
    assert "moved" in through(mount.root, root, os.listdir)
    mount.unmount()


@pytest.mark.parametrize("features", ["orphan_file", "^metadata_csum,uninit_bg"])
def test_a_stale_handle_is_no_damage(lab, features):
    mount = lab.mount(lab.image(features=features, mke2fs=["-g", 4096], garbage=True))
    handles = []
    for name in ("deleted", "reused"):
        (mount.root / name).touch()
        handles.append(handle_of(mount.root / name))
    numbers = [(mount.root / name).stat().st_ino for name in ("deleted", "reused")]
    for name in ("deleted", "reused"):
        (mount.root / name).unlink()
    mount.remount()
    (mount.root / "new").touch()
    assert (mount.root / "new").stat().st_ino in numbers
    mount.remount()
    count = os.statvfs(mount.root).f_files
    for number in (0, *range(2, 14), 500, count, count + 1, 2**32 + 11):
        handles.append(renumbered(handles[0], number))
    for handle in handles:
        with fails_with(errno.ESTALE):
            through(mount.root, handle, os.fstat)
    lab.verify(mount)


def test_stale_handles_beside_files_that_come_and_go(lab, medium):
    mount = lab.mount_on(medium, lab.image(16 * MIB, garbage=True))
    (mount.root / "first").touch()
    handle, first = handle_of(mount.root / "first"), (mount.root / "first").stat().st_ino

    def churn():
        for _ in range(40):
            for name in map(str, range(40)):
                (mount.root / name).touch()
            for name in map(str, range(40)):
                (mount.root / name).unlink()

    thread = threading.Thread(target=churn)
    thread.start()
    while thread.is_alive():
        for number in range(first + 1, first + 50):
            with fails_with(errno.ESTALE):
                through(mount.root, renumbered(handle, number), os.fstat)
    assert sorted(os.listdir(mount.root)) == ["first", "lost+found"]
    lab.verify(mount)


def test_an_nfs_export_on_the_guests_loopback(lab, guest):
    """The client's open file and folder outlive the daemon."""
    image = lab.image()
    script = """
        mount_volume /dev/nvme0n1 -o kernel
        export_over_nfs
        mkdir /run/client
        here=127.0.0.1
        busybox mount -t nfs4 -o vers=4.1,addr=$here,clientaddr=$here,noac $here:/ /run/client
        cp -a /usr/include/linux/usb /run/client/tree
        diff -r /usr/include/linux/usb "$mnt/tree"
        mkdir -p /run/client/a/b /run/client/gone
        echo kept >/run/client/a/b/file
        exec 7</run/client/a/b 8</run/client/gone
        rmdir "$mnt/gone"

        stop_nfs_server
        unmount_volume
        mount_volume /dev/nvme0n1 -o kernel 7<&- 8<&-
        export_over_nfs
        ls /dev/fd/7/ >listed
        refused stale stat /dev/fd/8/x
        exec 7<&- 8<&-
        umount /run/client
        stop_nfs_server
        unmount_volume
    """
    guest.run(image, script)
    assert guest.text("listed") == "file\n"
    assert "Stale file handle" in guest.text("stale")
    image.assert_clean()
