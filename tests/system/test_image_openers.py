"""Whoever opens an image finds it whole, though a plain FUSE mount makes nobody wait."""

import errno
import os

import pytest

from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import MIB, run, wait_until
from harness.image import Image

DATA = noise(4 * MIB)
# Each leaves what it saw of the file in `seen`, or of the image in `copy`.
OPENERS = {
    "cp": "cp $image copy",
    "zstd": "zstd -qc $image | zstd -qd --sparse -o copy",
    "e2fsck": "e2fsck -fn $image >report; grep -q ' 12/.* files' report; cp $image copy",
    "debugfs": "debugfs -R 'dump file seen' $image",
    "losetup": "loop=$(losetup -fr --show $image); cp $loop copy; losetup -d $loop",
    "mount": "mount -o loop,$access $image kernel; cp kernel/file seen; umount kernel",
}
# The daemon is held back, or it would often win the race without any lease.
ENDINGS = {
    "fusermount3": "stall; fusermount3 -u $root",
    "umount": "stall; umount -ci $root",
    "syncfs": "sync -f $root; stall",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("opener", OPENERS)
def test_straight_after(lab, opener, ending):
    image = lab.image(32 * MIB)
    mount = lab.mount(image, "commit=600")
    (lab.folder / "data").write_bytes(DATA)
    (lab.folder / "kernel").mkdir()
    script = f"""
        stall() {{ kill -STOP {mount.pid}; (sleep 0.1; kill -CONT {mount.pid}) & }}
        root={mount.root} image={image} access={"ro,noload" if ending == "syncfs" else "rw"}
        cp data {mount.root}/file
        {ENDINGS[ending]}
        {OPENERS[opener]}
    """
    run("bash", "-eo", "pipefail", "-c", script, cwd=lab.folder)
    if opener not in ("debugfs", "mount"):
        copy = Image(lab.folder / "copy")
        copy.assert_clean()
        copy.debugfs(f"dump file {lab.folder}/seen")
    assert_holds(lab.folder / "seen", DATA)
    if ending == "syncfs":
        (mount.root / "later").write_bytes(DATA)
        mount.unmount()
    assert mount.wait() == 0
    image.assert_clean()


def opens_without_waiting(image):
    try:
        os.close(os.open(image, os.O_RDONLY | os.O_NONBLOCK))
    except BlockingIOError:
        return False
    return True


def test_a_program_that_cannot_wait_gets_an_error_or_a_whole_image(lab):
    mount = lab.mount(lab.image(32 * MIB), "commit=600")
    (mount.root / "file").write_bytes(DATA)
    wait_until(lambda: opens_without_waiting(mount.source), "the image to be whole", 10)
    mount.crash()
    mount.source.assert_clean()


def is_leased(image):
    with open("/proc/locks") as locks:
        return any("LEASE" in line and f":{image.path.stat().st_ino} " in line for line in locks)


def test_programs_that_cannot_wait_open_an_image_at_rest(lab):
    image = lab.image(8 * MIB)
    mount = lab.mount(image)
    (mount.root / "file").touch()
    assert is_leased(image)
    wait_until(lambda: not is_leased(image), "the volume to rest", 10)
    assert "ext4" in run("blkid", "-p", image).stdout
    run("xz", "-0", "--keep", image)
    run("tar", "-cf", lab.new_path("tar"), "-C", lab.folder, image.path.name)
    lab.verify(mount)


@pytest.mark.parametrize("intruder", ["mount", "e2fsck"])
def test_another_writer_ends_our_writing(lab, intruder):
    image = lab.image(32 * MIB)
    mount = lab.mount(image)
    (mount.root / "file").write_bytes(DATA)
    if intruder == "mount":
        with lab.kernel(image) as root:
            (root / "theirs").write_bytes(DATA)
    else:
        # It refuses an image that it sees mounted, as it would not in a container.
        run("unshare", "--mount", "sh", "-ec", f"umount -il {mount.root}; e2fsck -fyD {image}")
    theirs = image.digest()
    with fails_with(errno.EROFS), opened(mount.root / "ours"):
        pass
    assert "another program" in mount.log()
    run("umount", "-i", mount.root)
    assert mount.wait() == 32
    assert image.digest() == theirs
    image.assert_clean()


def rested_mount(lab):
    mount = lab.mount(lab.image(32 * MIB))
    (mount.root / "file").write_bytes(DATA + bytes(MIB))
    wait_until(lambda: not is_leased(mount.source), "the volume to rest", 30)
    return mount


@pytest.mark.parametrize("keeps_times", [False, True])
@pytest.mark.parametrize("change", ["sif file mode 0100600", "unlink file"])
def test_a_writer_that_leaves_the_superblock_alone_ends_our_writing(lab, change, keeps_times):
    mount = rested_mount(lab)
    image = mount.source
    before = image.path.stat()
    with opened(image.path) as fd:
        superblock = os.pread(fd, 1024, 1024)
        run("debugfs", "-w", "-R", change, image)
        os.pwrite(fd, superblock, 1024)
    if keeps_times:
        os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    theirs = image.digest()
    with fails_with(errno.EROFS):
        (mount.root / "ours").mkdir()
    assert "another program" in mount.log()
    run("umount", "-i", mount.root)
    assert mount.wait() == 32
    assert image.digest() == theirs


def test_what_leaves_the_volume_as_it_was_is_no_other_writer(lab):
    mount = rested_mount(lab)
    harmless = [
        "chmod 600 $0; chown 0:1 $0; ln $0 link; mv $0 moved; mv moved $0; touch $0",
        "cp $0 copy; e2fsck -fn $0; dd if=copy of=$0 bs=1M conv=notrunc; fallocate -d $0",
    ]
    with opened(mount.root / "unlinked") as fd:
        os.write(fd, DATA)
        (mount.root / "unlinked").unlink()
        for number, script in enumerate(harmless):
            wait_until(lambda: not is_leased(mount.source), "the volume to rest", 30)
            run("sh", "-ec", script, mount.source, cwd=lab.folder)
            (mount.root / f"after{number}").mkdir()
    lab.verify(mount)
