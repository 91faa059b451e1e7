"""What the kernel's page cache keeps from the daemon changes no result.

Each test also runs on kernel ext4, which shows that it expects the right thing. None forks or
closes a descriptor while its pages are dirty, since FUSE writes them back at every close.
"""

import errno
import fcntl
import mmap
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from harness import calls
from harness.calls import as_user, copy_by_seeking, fails_with, noise, opened
from harness.host import KIB, MIB, run, why_no_uring_transport

ALICE = 1001
PAGE = mmap.PAGESIZE
OLD = 1_500_000_000
MONTH_S = 30 * 24 * 3600
RWF_NOAPPEND = 0x20
KINDS = {
    "ext4": (4096, None),
    "4k": (4096, "kernel"),
    "1k-uring": (1024, "kernel,transport=uring"),
    "writeback": (4096, "kernel,writeback_cache"),
}


class Place:
    """A mounted volume, and a way to see what it left on the disk."""

    def __init__(self, lab, kind):
        block, options = KINDS[kind]
        if "uring" in kind and why_no_uring_transport():
            pytest.skip(why_no_uring_transport())
        self.lab, self.kind = lab, kind
        self.image = lab.image(block=block, mke2fs=["-m", "25"])
        self.mount = lab.mount(self.image, options) if options else None
        self.root = self.mount.root if options else lab.new_folder()
        if not options:
            run("mount", "-t", "ext4", "-o", "loop", self.image, self.root)

    @contextmanager
    def stored(self):
        """Refused pages fail the unmount, which test_unmount_status.py shows."""
        run("umount", self.root)
        if self.mount:
            self.mount.wait()
        self.image.assert_clean()
        with self.lab.kernel(self.image, "ro") as root:
            yield root


@pytest.fixture(params=KINDS)
def place(request, lab):
    return Place(lab, request.param)


@pytest.mark.parametrize("is_preallocated", [False, True], ids=["sparse", "preallocated"])
def test_seeking_skips_no_mapped_store(place, is_preallocated):
    expected = bytearray(16 * MIB)
    with opened(place.root / "file") as fd:
        os.ftruncate(fd, len(expected))
        if is_preallocated:
            os.posix_fallocate(fd, 0, len(expected))
        with mmap.mmap(fd, 0) as mapping:
            for target in (mapping, expected):
                target[8 * MIB : 8 * MIB + 5] = b"store"
            # tar -S takes a file without blocks for one hole.
            assert os.fstat(fd).st_blocks > 0
            assert copy_by_seeking(fd) == expected
            if place.kind != "writeback":
                assert os.lseek(fd, 0, os.SEEK_DATA) > 0


def test_a_store_to_a_hole_that_was_read_before(place):
    path = place.root / "file"
    with opened(path) as fd:
        os.ftruncate(fd, MIB)
    if place.mount:
        place.mount.remount()
    path.read_bytes()
    assert path.stat().st_blocks == 0
    with opened(path) as fd, mmap.mmap(fd, 0) as mapping:
        mapping[-5:] = b"store"
        assert os.fstat(fd).st_blocks > 0
        assert copy_by_seeking(fd).endswith(b"store")


def test_a_store_to_a_page_that_was_punched_in_parts(place):
    with opened(place.root / "file") as fd:
        os.write(fd, noise(2 * PAGE))
        for offset in (0, PAGE // 2):
            calls.fallocate(fd, calls.PUNCH_HOLE, offset, PAGE // 2)
        with mmap.mmap(fd, 0) as mapping:
            mapping[:5] = b"store"
            assert copy_by_seeking(fd).startswith(b"store")


def test_seeking_skips_no_buffered_write(place):
    with opened(place.root / "file") as fd:
        os.pwrite(fd, noise(PAGE), MIB)
        assert os.fstat(fd).st_blocks > 0
        assert copy_by_seeking(fd) == bytes(MIB) + noise(PAGE)


def append_only_log(root):
    (root / "log").write_bytes(b"one\n")
    run("chown", ALICE, root / "log")
    run("chattr", "+a", root / "log")
    return root / "log"


def overwrite_after_setfl(fd):
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    os.pwrite(fd, b"ONE", 0)


def overwrite_without_appending(fd):
    os.pwritev(fd, [b"ONE"], 0, RWF_NOAPPEND)


def overwrite_through_a_mapping(fd):
    with mmap.mmap(fd, 0) as mapping:
        mapping[:3] = b"ONE"


@pytest.mark.parametrize(
    "overwrite", [overwrite_after_setfl, overwrite_without_appending, overwrite_through_a_mapping]
)
def test_an_append_only_file_cannot_be_overwritten(place, overwrite):
    log = append_only_log(place.root)
    assert log.read_bytes() == b"one\n"
    refusals = (errno.EPERM, errno.EACCES, errno.ENODEV, errno.EOPNOTSUPP)
    with as_user(ALICE), fails_with(*refusals), opened(log, os.O_RDWR | os.O_APPEND) as fd:
        os.write(fd, b"two\n")
        os.fsync(fd)
        overwrite(fd)
        os.fsync(fd)
    assert log.read_bytes() == b"one\ntwo\n"
    with place.stored() as root:
        assert (root / "log").read_bytes() == b"one\ntwo\n"


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_DIRECT])
def test_appends_of_any_size_reach_an_open_reader(place, flags):
    log = place.root / "log"
    log.touch()
    run("chattr", "+a", log)
    expected = b""
    with opened(log, flags | os.O_APPEND) as writer, opened(log, os.O_RDONLY) as reader:
        for size in (PAGE, 8 * MIB, PAGE) if flags & os.O_DIRECT else (10, 10, 8 * MIB, 10):
            with mmap.mmap(-1, size) as buffer:
                buffer[:] = noise(size, len(expected))
                assert os.write(writer, buffer) == size
                expected += buffer[:]
            assert os.pread(reader, 16 * MIB, 0) == expected
    with place.stored() as root:
        calls.assert_holds(root / "log", expected)


def test_a_descriptor_from_before_the_flag_still_overwrites(place):
    with opened(place.root / "log") as fd:
        os.write(fd, b"one\n")
        run("chattr", "+a", place.root / "log")
        # The kernel sends all cached pages through the newest descriptor.
        with opened(place.root / "log", os.O_WRONLY | os.O_APPEND) as logger:
            os.pwrite(fd, b"ONE", 0)
            os.write(logger, b"two\n")
            os.fsync(logger)
    with place.stored() as root:
        assert (root / "log").read_bytes() == b"ONE\ntwo\n"


# On ext4 the second store raises SIGBUS.
STORE_AROUND_THE_FLAG = f"""
import fcntl, mmap, os, struct, sys
fd = os.open(sys.argv[1], os.O_RDWR)
mapping = mmap.mmap(fd, 0)
mapping[:6] = b"before"
flags, = struct.unpack("i", fcntl.ioctl(fd, {calls.FS_IOC_GETFLAGS}, bytes(4)))
fcntl.ioctl(fd, {calls.FS_IOC_SETFLAGS}, struct.pack("i", flags | {calls.FS_IMMUTABLE_FL}))
mapping[int(sys.argv[2])] = 1
mapping.flush()
"""


@pytest.mark.parametrize("later", [100, PAGE], ids=["same page", "next page"])
def test_an_immutable_file_takes_only_earlier_stores(place, later):
    path = place.root / "file"
    path.write_bytes(bytes(3 * PAGE))
    command = [sys.executable, "-IS", "-c", STORE_AROUND_THE_FLAG, path, str(later)]
    assert subprocess.run(command, check=False, capture_output=True).returncode != 0
    expected = b"before".ljust(3 * PAGE, b"\0")
    calls.assert_holds(path, expected)
    with place.stored() as root:
        calls.assert_holds(root / "file", expected)


FILL_BY_STORES = """
import mmap, os, sys
os.setresuid(*[int(sys.argv[2])] * 3)
fd = os.open(sys.argv[1], os.O_RDWR)
os.ftruncate(fd, int(sys.argv[3]))
mapping = mmap.mmap(fd, 0)
mapping[:] = b"x" * len(mapping)
mapping.flush()
"""


@pytest.mark.parametrize("uid", [ALICE, 0])
def test_only_root_maps_the_reserved_blocks(place, uid):
    path = place.root / "file"
    path.touch()
    path.chmod(0o666)
    before = os.statvfs(place.root)
    reserved = before.f_bfree - before.f_bavail
    size = (before.f_bavail + reserved // 2) * before.f_frsize
    result = run(sys.executable, "-IS", "-c", FILL_BY_STORES, path, uid, size, check=False)
    assert (result.returncode == 0) == (uid == 0), result.stderr
    assert (os.statvfs(place.root).f_bfree > reserved * 0.9) == (uid != 0)


@pytest.mark.parametrize(("size", "ending"), [(2 * PAGE - 100, "munmap"), (3 * MIB, "msync")])
@pytest.mark.parametrize("order", ["store first", "time first", "stores around"])
def test_a_store_moves_mtime_and_a_time_set_later_stays(place, size, ending, order):
    path = place.root / "file"
    with opened(path) as fd:
        os.write(fd, noise(size))
        os.fsync(fd)
        with mmap.mmap(fd, 0) as mapping:
            if order != "time first":
                mapping[-5:] = b"first"
            os.utime(fd, (OLD, OLD))
            assert os.fstat(fd).st_mtime == OLD
            if order != "store first":
                mapping[:5] = b"later"
            if ending == "msync":
                mapping.flush()
    shown = path.stat().st_mtime
    assert (shown == OLD) == (order == "store first")
    with place.stored() as root:
        assert (root / "file").stat().st_mtime == shown


@pytest.mark.parametrize("order", ["store first", "time first"])
def test_times_of_a_huge_sparse_mapping(place, order):
    with opened(place.root / "file") as fd:
        os.ftruncate(fd, 1 << 40)
        with mmap.mmap(fd, 0) as mapping:
            assert mapping[0] == 0
            if order == "store first":
                mapping[-1] = 1
            os.utime(fd, (OLD, OLD))
            if order == "time first":
                mapping[-1] = 1
    assert ((place.root / "file").stat().st_mtime == OLD) == (order == "store first")


def make_cached_and_old(path, size):
    path.write_bytes(noise(size))
    path.read_bytes()
    os.utime(path, (time.time() - MONTH_S, time.time()))


@pytest.mark.parametrize("size", [8 * KIB, 8 * MIB])
def test_a_cached_read_moves_atime(place, size):
    path = place.root / "file"
    make_cached_and_old(path, size)
    assert path.stat().st_atime < time.time() - MONTH_S / 2
    before = place.mount and place.mount.stats()["latency"]["read"]["count"]
    with opened(path, os.O_RDONLY) as fd:
        os.pread(fd, 1, size - 1)
    shown = path.stat().st_atime
    assert shown > time.time() - MONTH_S / 2
    if place.mount and size > MIB:
        path.read_bytes()
        assert place.mount.stats()["latency"]["read"]["count"] == before
    with place.stored() as root:
        assert (root / "file").stat().st_atime == shown


@pytest.mark.parametrize(
    ("size", "flags", "length"),
    [
        (8 * KIB, os.O_RDONLY, 0),
        (8 * MIB, os.O_WRONLY, 0),
        (8 * MIB, os.O_RDONLY | os.O_NOATIME, 1),
    ],
    ids=["no read", "write only", "O_NOATIME"],
)
def test_what_leaves_atime_alone(place, size, flags, length):
    path = place.root / "file"
    make_cached_and_old(path, size)
    with opened(path, flags) as fd:
        if length:
            os.read(fd, length)
    assert path.stat().st_atime < time.time() - MONTH_S / 2
