"""A read-only mount has the kernel open files by itself, which lasts past a remount to rw."""

import ctypes
import errno
import mmap
import os

import pytest

from harness import calls, lane, samples
from harness.calls import assert_holds, copy_by_seeking, fails_with, noise, opened
from harness.host import KIB, MIB, run
from harness.lane_lab import CLIENT, cold_mount

MS_REMOUNT = 0x20


@pytest.fixture
def mount(lab, medium):
    """Read-only, and the kernel has been told to send no OPEN."""
    image = lab.image(garbage=True)
    with lab.kernel(image) as root:
        (root / "plain").write_bytes(b"old")
        with opened(root / "sparse") as fd:
            os.ftruncate(fd, MIB)
    mount = lab.mount_on(medium, image, "ro,kernel")
    assert_holds(mount.root / "plain", b"old")
    return mount


def test_readahead_and_preloading_go_on(lab):
    mount = cold_mount(lab, options="ro")
    assert_holds(mount.root / "1", lane.contents(1, 0, lane.FILE_BYTES))
    counters = mount.counters()
    assert counters["readahead_bytes"] > MIB
    assert counters["preload_files"] == 1
    assert counters["map_hits"] >= lane.FILE_BYTES // MIB


def test_holes_that_were_read_stay_holes_while_it_is_read_only(mount):
    assert_holds(mount.root / "sparse", bytes(MIB))
    with opened(mount.root / "sparse", os.O_RDONLY) as fd, fails_with(errno.ENXIO):
        os.lseek(fd, 0, os.SEEK_DATA)


def test_the_lane_has_room_after_more_files_than_it_has_maps(lab):
    image = lab.image(mke2fs=["-N", "10000"])
    with lab.kernel(image) as root:
        for number in range(9000):
            (root / str(number)).touch()
    root = lab.mount(image, "ro").root
    for number in range(9000):
        with opened(root / str(number), os.O_RDONLY) as fd:
            lane.get_ticket(fd)


def test_a_remount_ends_the_lane(lab, medium):
    """Nothing would tell of a writer's mapping."""
    mount = cold_mount(lab, medium, "ro")
    run(*CLIENT, "threads", cwd=mount.root)
    mount.make_writable()
    run(*CLIENT, "without_the_lane", cwd=mount.root)
    lab.verify(mount)


def test_a_store_to_a_hole_that_was_read_before_the_remount(lab, mount):
    assert_holds(mount.root / "sparse", bytes(MIB))
    mount.make_writable()
    with opened(mount.root / "sparse") as fd, mmap.mmap(fd, 0) as mapping:
        mapping[-5:] = b"store"
        assert copy_by_seeking(fd).endswith(b"store")
    lab.verify(mount)


def test_files_that_are_made_and_deleted_leave_nothing(lab, mount):
    mount.make_writable()
    free = os.statvfs(mount.root).f_bfree
    for _ in range(10):
        (mount.root / "new").write_bytes(noise(10 * MIB))
        with opened(mount.root / "new") as fd:
            (mount.root / "new").unlink()
            os.utime(fd, (1, 1))
            assert os.pread(fd, KIB, 0) == noise(10 * MIB)[:KIB]
    calls.syncfs(mount.root)
    assert os.statvfs(mount.root).f_bfree >= free - 10 * MIB // os.statvfs(mount.root).f_frsize
    lab.verify(mount)


def many_files(lab, flag=None):
    """More than one open's share of the search. The flag goes on the last."""
    image = lab.image(mke2fs=["-N", "20000"])
    with lab.kernel(image) as root:
        for number in range(15000):
            (root / str(number)).touch()
        (root / "last").write_bytes(b"old")
        if flag:
            run("chattr", flag, root / "last")
    return image


def requests_for_opens(mount, count):
    before = mount.counters()["fuse_requests"]
    for _ in range(count):
        os.close(os.open(mount.root / "last", os.O_RDONLY))
    return mount.counters()["fuse_requests"] - before


@pytest.mark.parametrize("flag", ["+i", "+a"])
@pytest.mark.parametrize("opens_before", [1, 100])
def test_a_guarded_file_is_still_refused_at_its_open(lab, flag, opens_before):
    mount = lab.mount(many_files(lab, flag), "ro,kernel")
    requests_for_opens(mount, opens_before)
    mount.make_writable()
    with fails_with(errno.EPERM):
        os.open(mount.root / "last", os.O_RDWR)
    run("chattr", "-ia", mount.root / "last")
    (mount.root / "last").write_bytes(b"new")
    lab.verify(mount)


def test_opens_end_once_no_guarded_file_has_been_found(lab):
    mount = lab.mount(many_files(lab), "ro")
    with opened(mount.root / "last", os.O_RDONLY) as early:
        requests_for_opens(mount, 10)
        assert requests_for_opens(mount, 100) < 10
        assert os.pread(early, 9, 0) == b"old"


def test_quota_files_do_not_count_as_guarded(lab):
    mount = lab.mount(lab.image(features="quota,project"))
    (mount.root / "last").write_bytes(b"old")
    mount.options += ",ro"
    mount.remount()
    assert requests_for_opens(mount, 100) < 20


@pytest.mark.parametrize("flag", ["+i", "+a"])
def test_a_flag_that_no_open_could_enforce_is_refused(lab, mount, flag):
    mount.make_writable()
    refusal = run("chattr", flag, mount.root / "plain", check=False)
    assert "not supported" in refusal.stderr
    assert "opens=always" in mount.log()
    (mount.root / "folder").mkdir()
    run("chattr", flag, mount.root / "folder")
    lab.verify(mount)


def test_every_fsync_reports_a_lost_store(mount):
    """Nothing tells the open files apart, and each is owed the error."""
    mount.make_writable()
    with opened(mount.root / "sparse") as fd, mmap.mmap(fd, 0) as mapping:
        samples.fill(mount.root / "ballast")
        mapping[:] = noise(MIB)
        for _ in range(3):
            with fails_with(errno.ENOSPC, errno.EIO):
                os.fsync(fd)


def test_with_opens_always_a_remount_changes_nothing_about_opens(mount):
    mount.options += ",opens=always"
    mount.remount()
    assert_holds(mount.root / "plain", b"old")
    mount.make_writable()
    run("chattr", "+i", mount.root / "plain")
    with fails_with(errno.EPERM):
        os.open(mount.root / "plain", os.O_WRONLY)


@pytest.mark.parametrize("options", ["ro", "ro,opens=always"])
def test_a_store_after_a_refused_remount_is_not_lost_in_silence(lab, options):
    image = lab.image()
    with lab.kernel(image) as root:
        (root / "file").write_bytes(b"old")
    mount = lab.mount(image, f"{options},norecovery")
    assert_holds(mount.root / "file", b"old")
    remount = ctypes.c_ulong(MS_REMOUNT)
    calls.checked(calls.libc.mount(None, os.fsencode(mount.root), None, remount, None))
    with (
        fails_with(errno.EROFS),
        opened(mount.root / "file", os.O_RDWR) as fd,
        mmap.mmap(fd, 0) as mapping,
    ):
        mapping[:] = b"new"
        mapping.flush()
