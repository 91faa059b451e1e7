"""Seeded random operations have the same outcomes on aiosfs as on the kernel's ext4."""

import fcntl
import hashlib
import mmap
import os
import random
import struct
from contextlib import ExitStack
from functools import partial

import pytest

from harness import calls, tree
from harness.calls import noise, opened, outcome
from harness.host import KIB, MIB

STEPS = 2500
FILE_BYTES = 600 * KIB
# Many files, so that each keeps holes that the kernel has never cached.
MAPPED_FILES, MAPPED_BYTES = 100, 128 * KIB


def namespace_step(dice, name_bytes=230):
    """Return a description, and a function that takes the root to act on."""

    def path():
        # Long names make directories split; so few of them make operations collide.
        return "/".join(dice.choice("abcde") * name_bytes for _ in range(dice.choice([1, 2, 2, 3])))

    a, b, size = path(), path(), dice.choice([0, 10, 90, 300, 5000])
    flag = dice.choice([0, 0, calls.NOREPLACE, calls.EXCHANGE, calls.WHITEOUT])
    key = f"user.{dice.randrange(2)}"

    def write(root):
        with opened(root / a, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW) as fd:
            return os.write(fd, noise(size, size))

    operations = {
        "mkdir": lambda root: os.mkdir(root / a),
        "mkdir -p": lambda root: os.makedirs(root / a),
        "rmdir": lambda root: os.rmdir(root / a),
        "unlink": lambda root: os.unlink(root / a),
        "write": write,
        "link": lambda root: os.link(root / a, root / b, follow_symlinks=False),
        "symlink": lambda root: os.symlink("t" * (size % 200 + 1), root / a),
        "rename": lambda root: calls.rename(root / a, root / b, flag),
        "list": lambda root: sorted(os.listdir(root / a)),
        "links": lambda root: os.lstat(root / a).st_nlink,
        "setxattr": lambda root: os.setxattr(root / a, key, noise(min(size, 300))),
        "removexattr": lambda root: os.removexattr(root / a, key),
    }
    name = dice.choice(list(operations))
    return (
        f"{name} {a[:: name_bytes + 1]} {b[:: name_bytes + 1]} size={size} flag={flag}",
        operations[name],
    )


def data_step(dice):
    """Return a description, and a function that takes the descriptor to act on."""
    offset, length = dice.randrange(FILE_BYTES), dice.randrange(1, dice.choice([600, 60_000]))
    if dice.random() < 0.3:
        offset, length = offset // 1024 * 1024, length // 1024 * 1024 + 1024
    data = dice.randbytes(length)
    mode = dice.choice([0, calls.ZERO_RANGE]) | dice.choice([0, calls.KEEP_SIZE])

    def read(fd):
        # Without this the kernel would answer from its own cache.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return hashlib.sha1(os.pread(fd, 4 * length, offset)).hexdigest()

    def store(fd):
        if offset + length <= os.fstat(fd).st_size:
            with mmap.mmap(fd, 0) as mapping:
                mapping[offset : offset + length] = data

    def write_only(fd):
        with opened(f"/proc/self/fd/{fd}", os.O_WRONLY) as other:
            return os.pwrite(other, data, offset)

    def copy(fd):
        source = (offset + FILE_BYTES // 2) % FILE_BYTES
        return os.copy_file_range(fd, fd, length, source, offset)

    operations = {
        "write": lambda fd: os.pwrite(fd, data, offset),
        "write-only": write_only,
        "copy": copy,
        "read": read,
        "store": store,
        "truncate": lambda fd: os.ftruncate(fd, offset),
        "punch": lambda fd: calls.fallocate(fd, calls.PUNCH_HOLE, offset, length),
        "fallocate": lambda fd: calls.fallocate(fd, mode, offset, length),
        "fsync": os.fsync,
    }
    name = dice.choices(list(operations), weights=[5, 3, 2, 8, 2, 1, 2, 2, 1])[0]
    return f"{name} offset={offset} length={length} mode={mode}", operations[name]


def run_in_step(make_step, seed, ours, theirs):
    dice = random.Random(seed)
    for number in range(STEPS):
        description, operation = make_step(dice)
        expected = outcome(operation, theirs)
        assert outcome(operation, ours) == expected, f"step {number}: {description}"


@pytest.mark.parametrize("seed", [1, 2])
def test_the_namespace(lab, root, block, seed):
    with lab.kernel(lab.image(block=block)) as oracle:
        run_in_step(namespace_step, seed, root, oracle)
        unrelated = ("inode", "mtime", "ctime", "size")
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(root), "at the end", unrelated)


@pytest.mark.parametrize(
    "options", ["cache_size=8M", "writeback_cache", "preload=off,pool=off", "ro"]
)
@pytest.mark.parametrize("block_size", [1024, 4096])
def test_file_data(lab, block_size, options, medium):
    mount = lab.writable_mount_on(medium, lab.image(block=block_size, garbage=True), options)
    with lab.kernel(lab.image(block=block_size)) as oracle:
        with opened(mount.root / "file") as ours, opened(oracle / "file") as theirs:
            run_in_step(data_step, f"{block_size}{options}", ours, theirs)
        mount.remount()
        calls.assert_holds(mount.root / "file", (oracle / "file").read_bytes())
    lab.verify(mount)


class Mapped:
    """A sparse file that stays mapped, so that the daemon sees stores only when it is synced."""

    def __init__(self, path, stack):
        self.fd = stack.enter_context(opened(path))
        os.ftruncate(self.fd, MAPPED_BYTES)
        self.pages = stack.enter_context(mmap.mmap(self.fd, 0))
        # Otherwise one fault would bring in, and cast doubt on, the whole file.
        self.pages.madvise(mmap.MADV_RANDOM)


def mapped_step(dice):
    """Return a description, and a function that takes a list of Mapped to act on."""
    which, length = dice.randrange(MAPPED_FILES), dice.choice([1, 700, 1024, 4096, 9000])
    offset = dice.randrange(0, MAPPED_BYTES - length, dice.choice([1, 1024, 4096]))
    data, time = dice.randbytes(length), dice.randrange(10**9)

    def store(file):
        file.pages[offset : offset + length] = data

    def store_and_set_time(file):
        store(file)
        os.utime(file.fd, (time, time))
        file.pages.flush()
        return os.fstat(file.fd).st_mtime

    def set_time_and_store(file):
        file.pages.flush()
        os.utime(file.fd, (time, time))
        file.pages[offset] ^= 0xFF
        file.pages.flush()
        return os.fstat(file.fd).st_mtime == time

    operations = {
        "store": store,
        "load": lambda file: file.pages[offset : offset + length],
        "write": lambda file: os.pwrite(file.fd, data, offset),
        "punch": lambda file: calls.fallocate(file.fd, calls.PUNCH_HOLE, offset, length),
        "zero": lambda file: calls.fallocate(file.fd, calls.ZERO_RANGE, offset, length),
        "copy": lambda file: hashlib.sha1(calls.copy_by_seeking(file.fd)).hexdigest(),
        "store and set time": store_and_set_time,
        "set time and store": set_time_and_store,
    }
    name = dice.choices(list(operations), weights=[8, 2, 4, 4, 2, 8, 1, 1])[0]
    description = f"{name} file={which} offset={offset} length={length}"
    return description, lambda files: operations[name](files[which])


@pytest.mark.parametrize(
    ("block_size", "options"), [(4096, ""), (1024, ""), (4096, "writeback_cache"), (4096, "ro")]
)
def test_shared_mappings(lab, block_size, options):
    mount = lab.writable_mount_on("image", lab.image(block=block_size, garbage=True), options)
    with lab.kernel(lab.image(block=block_size)) as oracle:
        with ExitStack() as stack:
            ours, theirs = (
                [Mapped(root / str(number), stack) for number in range(MAPPED_FILES)]
                for root in (mount.root, oracle)
            )
            run_in_step(mapped_step, f"{block_size}{options}", ours, theirs)
        mount.remount()
        for name in map(str, range(MAPPED_FILES)):
            calls.assert_holds(mount.root / name, (oracle / name).read_bytes())
    lab.verify(mount)


def seek_step(dice):
    """Return a description, and a function that takes the descriptor to act on. None reads."""
    offset, length = dice.randrange(FILE_BYTES), dice.randrange(1, 30_000)
    operations = {
        "write": lambda fd: os.pwrite(fd, noise(length // 8 + 1), offset),
        "truncate": lambda fd: os.ftruncate(fd, offset),
        "punch": lambda fd: calls.fallocate(fd, calls.PUNCH_HOLE, offset, length),
        "data": lambda fd: os.fsync(fd) or os.lseek(fd, offset, os.SEEK_DATA),
        "hole": lambda fd: os.fsync(fd) or os.lseek(fd, offset, os.SEEK_HOLE),
    }
    name = dice.choices(list(operations), weights=[16, 1, 6, 4, 4])[0]
    return f"{name} offset={offset} length={length}", operations[name]


def test_hole_seeking(lab, medium):
    mount = lab.mount_on(medium, lab.image(block=4096))
    with (
        lab.kernel(lab.image(block=4096)) as oracle,
        opened(mount.root / "file") as ours,
        opened(oracle / "file") as theirs,
    ):
        run_in_step(seek_step, medium, ours, theirs)
    lab.verify(mount)


def set_protection(path, wanted):
    with opened(path, os.O_RDONLY) as fd:
        (flags,) = struct.unpack("i", fcntl.ioctl(fd, calls.FS_IOC_GETFLAGS, bytes(4)))
        flags = flags & ~(calls.FS_APPEND_FL | calls.FS_IMMUTABLE_FL) | wanted
        fcntl.ioctl(fd, calls.FS_IOC_SETFLAGS, struct.pack("i", flags))


def flags_step(dice):
    """Return a description, and a function that takes the root to act on."""
    a, b = ("/".join(dice.choices("abc", k=dice.choice([1, 2]))) for _ in "ab")
    flag = dice.choice([0, 0, 0, calls.FS_APPEND_FL, calls.FS_IMMUTABLE_FL])
    access = dice.choice([os.O_WRONLY, os.O_RDWR]) | dice.choice([0, os.O_APPEND, os.O_APPEND])
    access |= dice.choice([0, 0, os.O_CREAT, os.O_TRUNC])
    mode = dice.choice([0, calls.KEEP_SIZE, calls.PUNCH_HOLE, calls.ZERO_RANGE])
    exchange = dice.choice([0, calls.EXCHANGE])

    def through_descriptor(change):
        def operation(root):
            with opened(root / a, access) as fd:
                return change(fd)

        return operation

    def overwrite(fd):
        # ext4 refuses the first call, and we the second.
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)
        return os.pwrite(fd, b"over", 0)

    operations = {
        "chattr": lambda root: set_protection(root / a, flag),
        "chattr again": lambda root: set_protection(root / a, flag),
        "write": through_descriptor(lambda fd: os.write(fd, b"more")),
        "overwrite": through_descriptor(overwrite),
        "ftruncate": through_descriptor(lambda fd: os.ftruncate(fd, 2)),
        "fallocate": through_descriptor(lambda fd: calls.fallocate(fd, mode, 1, 9)),
        "truncate": lambda root: os.truncate(root / a, 7),
        "mkdir": lambda root: os.mkdir(root / a),
        "mknod": lambda root: os.mknod(root / a),
        "rmdir": lambda root: os.rmdir(root / a),
        "unlink": lambda root: os.unlink(root / a),
        "link": lambda root: os.link(root / a, root / b),
        "rename": lambda root: calls.rename(root / a, root / b, exchange),
        "chmod": lambda root: os.chmod(root / a, 0o750),
        "chown": lambda root: os.chown(root / a, 0, 0),
        "touch": lambda root: os.utime(root / a),
        "backdate": lambda root: os.utime(root / a, (1, 1)),
        "setxattr": lambda root: os.setxattr(root / a, "user.a", b"b"),
        "removexattr": lambda root: os.removexattr(root / a, "user.a"),
    }
    name = dice.choice(list(operations))

    def attempt(root):
        # The kernel does not know of our flags, so it finds a second fault first.
        result = outcome(operations[name], root)
        return "EPERM" if result in ("ENOTDIR", "EISDIR") else result

    return f"{name} {a} {b} flag={flag:#x} access={access:#o} mode={mode}", attempt


@pytest.mark.parametrize("seed", [1, 2])
def test_file_flags(lab, seed):
    mount = lab.mount(lab.image(), "kernel")
    with lab.kernel(lab.image()) as oracle:
        run_in_step(flags_step, seed, mount.root, oracle)
        unrelated = ("inode", "mtime", "ctime", "size")
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(mount.root), "at the end", unrelated)
    lab.verify(mount)


def begin_with_small_things(root):
    dice = random.Random(0)
    for _ in range(300):
        outcome(namespace_step(dice, name_bytes=3)[1], root)
    (root / "file").write_bytes(b"small")


@pytest.mark.parametrize("mke2fs", ["-t ext3 -b 1024", "-t ext2 -O ^dir_index", "-O inline_data"])
def test_other_formats(lab, mke2fs):
    image = lab.image(mke2fs=mke2fs.split(), garbage=True)
    # The kernel begins, since only it makes things inline. As an oracle it would lose such data.
    with lab.kernel(image) as root:
        begin_with_small_things(root)
    with lab.kernel(lab.image(mke2fs=mke2fs.replace("inline", "^inline").split())) as oracle:
        begin_with_small_things(oracle)
        mount = lab.mount(image, "kernel,cache_size=8M")
        run_in_step(partial(namespace_step, name_bytes=3), 1, mount.root, oracle)
        run_in_step(namespace_step, 2, mount.root, oracle)
        with opened(mount.root / "file") as ours, opened(oracle / "file") as theirs:
            run_in_step(data_step, mke2fs, ours, theirs)
        mount.remount()
        unrelated = ("inode", "mtime", "ctime", "size")
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(mount.root), "at the end", unrelated)
    lab.verify(mount)


SHORT_INODES = 40


def short_inode_step(dice):
    """Return a description, and a function that takes the root to act on."""
    name, key = str(dice.randrange(SHORT_INODES)), f"user.{dice.choice('abc')}"
    value = dice.randbytes(dice.choice([0, 20, 68, 72, 96, 200]))
    edges = [-(2**40), -(2**31), 0, 2**31, 2**32, 2**34 - 2**31, 2**40]
    times = tuple(dice.choice(edges) * 10**9 + dice.randrange(-(10**10), 10**10) for _ in "am")
    operations = {
        "utime": lambda root: os.utime(root / name, ns=times),
        "times": lambda root: far_times(root / name),
        "setxattr": lambda root: os.setxattr(root / name, key, value),
        "getxattr": lambda root: os.getxattr(root / name, key),
        "removexattr": lambda root: os.removexattr(root / name, key),
    }
    operation = dice.choice(list(operations))
    return f"{operation} {name} {key} size={len(value)} times={times}", operations[operation]


def far_times(path):
    status = os.stat(path)
    return status.st_atime_ns, status.st_mtime_ns


@pytest.mark.parametrize("mke2fs", ["-I 256", "-I 256 -O ^metadata_csum,^ext_attr", "-I 128"])
def test_short_inodes(lab, mke2fs):
    image, dice = lab.image(8 * MIB, mke2fs=mke2fs.split()), random.Random(mke2fs)
    names = [str(number) for number in range(SHORT_INODES)]
    image.debugfs(*(f"write /dev/null {name}" for name in names), write=True)
    for name in names if "256" in mke2fs else ():
        extra_bytes = dice.choice([0, 4, 8, 12, 16, 28])
        fills_inode = extra_bytes > 0 and "ext_attr" not in mke2fs and dice.random() < 0.7
        image.shorten_inode(name, extra_bytes, fills_inode and {"a": noise(100 - extra_bytes)})
    with lab.kernel(image.copy("twin"), "noatime") as oracle:
        mount = lab.mount(image, "noatime")
        run_in_step(short_inode_step, mke2fs, mount.root, oracle)
        # The oracle stays mounted, since Linux sometimes gives up on an inode that it could expand.
        expected = [far_times(oracle / name) for name in names]
        mount.remount()
        assert [far_times(mount.root / name) for name in names] == expected
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(mount.root), "at the end", ["ctime"])
    lab.verify(mount)
    with lab.kernel(image, "ro") as root:
        assert [far_times(root / name) for name in names] == expected
