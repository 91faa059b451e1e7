"""System calls that Python lacks, and short forms of those that tests make often."""

import ctypes
import errno
import functools
import mmap
import os
import random
from contextlib import contextmanager, suppress

NOREPLACE, EXCHANGE, WHITEOUT = 1, 2, 4
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 0x01, 0x03, 0x10
FS_IOC_GETFLAGS, FS_IOC_SETFLAGS = 0x80086601, 0x40086602
FS_IMMUTABLE_FL, FS_APPEND_FL = 0x10, 0x20
AT_FDCWD = -100
AT_SYMLINK_FOLLOW = 0x400
PR_SET_CHILD_SUBREAPER = 36
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000
# What a call gives if the daemon goes while the call waits.
CUT_SHORT = (errno.ECONNABORTED, errno.ECANCELED)

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def rename(old, new, flags=0):
    checked(libc.renameat2(AT_FDCWD, os.fsencode(old), AT_FDCWD, os.fsencode(new), flags))


def fallocate(fd, mode, offset, length):
    checked(libc.fallocate64(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def link_descriptor(fd, path):
    source = b"/proc/self/fd/%d" % fd
    checked(libc.linkat(AT_FDCWD, source, AT_FDCWD, os.fsencode(path), AT_SYMLINK_FOLLOW))


def read_entries(fd, buffer_bytes):
    """Make one getdents64 call, and return each entry's name and the cookie that follows it."""
    buffer = ctypes.create_string_buffer(buffer_bytes)
    length = checked(libc.getdents64(fd, buffer, buffer_bytes))
    records, entries = buffer.raw[:length], []
    while records:
        name = records[19 : records.index(b"\0", 19)]
        entries.append((os.fsdecode(name), int.from_bytes(records[8:16], "little")))
        records = records[int.from_bytes(records[16:18], "little") :]
    return entries


def adopt_orphans():
    """Become the parent of daemons that go to the background, to learn how they exit."""
    checked(libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def keep_mounts_private():
    """Else a test that makes a mount namespace would pin the mounts of those running beside it."""
    checked(libc.unshare(CLONE_NEWNS))
    checked(libc.mount(b"none", b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None))


@contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o644):
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def opened_across_crash(path, flags=os.O_RDWR | os.O_CREAT):
    """Like opened(), but close may find the daemon gone."""
    fd = os.open(path, flags, 0o644)
    try:
        yield fd
    finally:
        with suppress(OSError):
            os.close(fd)


def read_aligned(fd, length, offset):
    """pread into a buffer that O_DIRECT accepts."""
    with mmap.mmap(-1, length) as buffer:
        return buffer[: os.preadv(fd, [buffer], offset)]


def fsync_path(path):
    with opened(path, os.O_RDONLY) as fd:
        os.fsync(fd)


def outcome(operation, *arguments):
    try:
        return operation(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


@contextmanager
def fails_with(*codes):
    names = " or ".join(errno.errorcode[code] for code in codes)
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise AssertionError(f"expected {names}, got {error}") from error
    else:
        raise AssertionError(f"expected {names}, but the call succeeded")


@contextmanager
def as_user(uid, gid=None, groups=()):
    saved = os.getgroups()
    os.setgroups(groups)
    os.setegid(uid if gid is None else gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(saved)


@contextmanager
def umask(mask):
    saved = os.umask(mask)
    try:
        yield
    finally:
        os.umask(saved)


def permissions(path):
    return os.lstat(path).st_mode & 0o7777


@functools.lru_cache(maxsize=16)
def noise(length, seed=0):
    return random.Random(seed).randbytes(length)


def assert_holds(path, expected):
    """Compare a file with bytes, and name the first difference instead of printing both."""
    found = path.read_bytes()
    if found != expected:
        at = len(os.path.commonprefix([found, bytes(expected)]))
        raise AssertionError(
            f"{path} has {len(found)} bytes and should have {len(expected)}; at {at} it holds "
            f"{found[at : at + 8].hex()}, not {expected[at : at + 8].hex()}"
        )


def syncfs(path):
    with opened(path, os.O_RDONLY) as fd:
        checked(libc.syncfs(fd))


def copy_by_seeking(fd):
    """Read a file as cp does, with zeros for what SEEK_DATA skips."""
    copy, at = bytearray(os.fstat(fd).st_size), 0
    with fails_with(errno.ENXIO):
        while True:
            start = os.lseek(fd, at, os.SEEK_DATA)
            at = os.lseek(fd, start, os.SEEK_HOLE)
            copy[start:at] = os.pread(fd, at - start, start)
    return copy
