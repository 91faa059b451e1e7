"""Trees that several tests need, made with plain system calls on any filesystem."""

import errno
import os
import stat
from contextlib import contextmanager

from harness.calls import KEEP_SIZE, fails_with, fallocate, noise, opened
from harness.host import GIB, KIB, MIB, run


def long_names(count, length=200):
    return [f"{number:06}".ljust(length, "n") for number in range(count)]


def create_all(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        os.mknod(folder / name, stat.S_IFREG | 0o644)


def write_islands(path, block, numbers):
    """Write block 2n for each n. The holes between them force one extent each."""
    with opened(path) as fd:
        for number in numbers:
            os.pwrite(fd, noise(block, number), 2 * number * block)
        os.fsync(fd)


def islands(block, count):
    """Return what write_islands() leaves for range(count)."""
    return bytearray(bytes(block).join(noise(block, number) for number in range(count)))


@contextmanager
def unless_unsupported():
    """Indirect blocks cannot be preallocated."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise


def populate(root, *, plain=False):
    """Make one of every structure, in about 8 MiB. `plain` needs neither xattrs nor large files."""
    root.mkdir(exist_ok=True)
    for size in (0, 1, 1023, 4096, 4097, 100 * KIB, 3 * MIB + 5):
        (root / f"size-{size}").write_bytes(noise(size, size))
    write_islands(root / "islands", 4096, range(400))
    with opened(root / "sparse") as fd:
        os.pwrite(fd, b"beyond 32 bits", GIB if plain else 5 * GIB)
    with opened(root / "preallocated") as fd:
        with unless_unsupported():
            fallocate(fd, 0, 0, 256 * KIB)
            fallocate(fd, KEEP_SIZE, 256 * KIB, 256 * KIB)
        os.pwrite(fd, b"in the middle", 100 * KIB)
    create_all(root / "indexed", long_names(300))
    (root / "a/b/c").mkdir(parents=True)
    os.link(root / "size-4097", root / "a/b/hard-link")
    (root / "short-link").symlink_to("size-1")
    (root / "long-link").symlink_to("x" * 500)
    os.mknod(root / "fifo", stat.S_IFIFO | 0o600)
    os.mknod(root / "socket", stat.S_IFSOCK | 0o755)
    os.mknod(root / "device", stat.S_IFCHR, os.makedev(4000, 70000))
    os.chown(root / "size-1023", 100_000, 200_000)
    os.chmod(root / "size-1023", 0o6751)
    os.utime(root / "size-4096", ns=(1, 5_000_000_000_123_456_789))
    if plain:
        return
    os.setxattr(root / "size-1", "user.in-inode", b"small")
    os.setxattr(root / "size-1", "trusted.in-block", noise(600))
    run("setfacl", "-m", "u:1234:rx,d:g:5678:rwx", root / "a")
    (root / "a/inherits").touch()


def fill(path, piece=100_000):
    """Write until write itself reports ENOSPC, and return every byte that it accepted."""
    accepted = bytearray()
    with opened(path) as fd:
        with fails_with(errno.ENOSPC):
            for number in range(100 * MIB // piece):
                data = noise(piece, number)
                accepted += data[: os.write(fd, data)]
        os.fsync(fd)
    return accepted
