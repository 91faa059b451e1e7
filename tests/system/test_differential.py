"""Seeded random operations have the same outcomes on aiosfs as on the kernel's ext4."""

import errno
import hashlib
import mmap
import os
import random
from functools import partial

import pytest

from harness import calls, tree
from harness.calls import noise, opened
from harness.host import KIB

STEPS = 2500
FILE_BYTES = 600 * KIB


def outcome(operation, *arguments):
    try:
        return operation(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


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

    operations = {
        "write": lambda fd: os.pwrite(fd, data, offset),
        "read": read,
        "store": store,
        "truncate": lambda fd: os.ftruncate(fd, offset),
        "punch": lambda fd: calls.fallocate(fd, calls.PUNCH_HOLE, offset, length),
        "fallocate": lambda fd: calls.fallocate(fd, mode, offset, length),
        "fsync": os.fsync,
    }
    name = dice.choices(list(operations), weights=[8, 8, 2, 1, 2, 2, 1])[0]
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


@pytest.mark.parametrize("options", ["cache_size=8M", "writeback_cache", "preload=off,pool=off"])
@pytest.mark.parametrize("block_size", [1024, 4096])
def test_file_data(lab, block_size, options):
    mount = lab.mount(lab.image(block=block_size, garbage=True), options)
    with lab.kernel(lab.image(block=block_size)) as oracle:
        with opened(mount.root / "file") as ours, opened(oracle / "file") as theirs:
            run_in_step(data_step, f"{block_size}{options}", ours, theirs)
        mount.remount()
        calls.assert_holds(mount.root / "file", (oracle / "file").read_bytes())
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
