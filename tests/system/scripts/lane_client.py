"""lane_client.py CASE [ARGUMENT...]: runs under aiosfs-run, in a folder with files 1 and 2."""

import ctypes
import errno
import itertools
import mmap
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import calls
from harness.calls import fails_with, libc, opened
from harness.host import wait_until
from harness.lane import BLOCK, IS_WATCHED_AT, WANTS_WATCHING_AT, contents, counters, scattered

SIZE = 8 << 20
DIRECT = os.O_RDONLY | os.O_DIRECT
folder = os.open(".", os.O_RDONLY)
long = ctypes.c_long
libc.fdopen.restype = ctypes.c_void_p


@contextmanager
def taking_the_lane(least, most=None):
    before = counters(folder)["lane_reads"]
    yield
    taken = counters(folder)["lane_reads"] - before
    assert least <= taken <= (taken if most is None else most), f"{taken} reads took the lane"


def read_at_random(fd, tag, count=40, seed=0):
    for offset in scattered(count, SIZE, seed):
        assert os.pread(fd, BLOCK, offset) == contents(tag, offset, BLOCK)


def read_until_on_the_lane(fd, tag):
    """A descriptor rests for a while after reads that had no use for the lane."""
    before = counters(folder)["lane_reads"]
    for seed in range(1000):
        read_at_random(fd, tag, 10, seed)
        if counters(folder)["lane_reads"] > before + 3:
            return
    raise AssertionError("no read took the lane")


def every_form():
    length = 5001
    buffer = ctypes.create_string_buffer(length)
    start = ctypes.addressof(buffer)
    vectors = (long * 6)(start, 1000, start, 0, start + 1000, length - 1000)
    plain, vectored = (buffer, long(length)), (vectors, 3)
    at_position = {"read": plain, "__read_chk": (*plain, long(length)), "readv": vectored}
    at_offset = {
        **dict.fromkeys(["pread", "pread64"], (plain, ())),
        **dict.fromkeys(["__pread_chk", "__pread64_chk"], (plain, (long(length),))),
        **dict.fromkeys(["preadv", "preadv64"], (vectored, ())),
        **dict.fromkeys(["preadv2", "preadv64v2"], (vectored, (0,))),
    }
    offsets = iter(offset + 77 for offset in scattered(200, SIZE))
    fd = os.open("1", os.O_RDONLY)
    os.pread(fd, 1, next(offsets))
    for name in [*at_position, *at_offset] * 3:
        offset = next(offsets)
        position = os.lseek(fd, offset if name in at_position else 5, os.SEEK_SET)
        arguments = at_position.get(name) or (
            *at_offset[name][0],
            long(offset),
            *at_offset[name][1],
        )
        with taking_the_lane(1, 1):
            ctypes.set_errno(errno.EDOM)
            assert libc[name](fd, *arguments) == length, name
            assert ctypes.get_errno() == errno.EDOM
        assert buffer.raw == contents(1, offset, length), name
        assert os.lseek(fd, 0, os.SEEK_CUR) == position + length * (name in at_position)


def errors_and_ends():
    fd = os.open("1", DIRECT)
    read_until_on_the_lane(fd, 1)
    for name, *arguments, code in (
        ("pread", long(8), long(BLOCK), long(50 * BLOCK), errno.EFAULT),
        ("preadv", long(8), 2, long(60 * BLOCK), errno.EFAULT),
        ("preadv", long(8), -1, long(70 * BLOCK), errno.EINVAL),
        ("pread", ctypes.create_string_buffer(9), long(9), long(-1), errno.EINVAL),
    ):
        assert (libc[name](fd, *arguments), ctypes.get_errno()) == (-1, code), name
    os.lseek(fd, 90 * BLOCK, os.SEEK_SET)
    assert (libc.read(fd, long(8), long(BLOCK)), ctypes.get_errno()) == (-1, errno.EFAULT)
    assert os.lseek(fd, 0, os.SEEK_CUR) == 90 * BLOCK
    for offset, length, there in (
        (SIZE - 9, 99, 9),
        (SIZE + BLOCK, 9, 0),
        (BLOCK, 1 << 20, 1 << 20),
    ):
        assert os.pread(fd, length, offset) == contents(1, offset, there)
    # The pass outlives this descriptor, through its twin.
    os.dup(fd)
    libc["__dup2"](os.open("1", os.O_PATH), fd)
    for offset in scattered(5, SIZE):
        with fails_with(errno.EBADF):
            os.pread(fd, BLOCK, offset)


def overflow():
    libc["__pread_chk"](0, ctypes.create_string_buffer(9), long(9), long(0), long(8))


def read_on(fd, start):
    """The second follows the first, and so goes the ordinary way."""
    for offset in (int(start), int(start) + 100):
        assert os.read(int(fd), 100) == contents(1, offset, 100)


def read_on_after_exec(fd, start):
    read_until_on_the_lane(int(fd), 1)
    read_on(fd, start)


def position():
    fd = os.open("1", DIRECT)
    read_until_on_the_lane(fd, 1)
    os.set_inheritable(fd, True)
    for start in (804 * BLOCK, 84 * BLOCK + 1, 1604 * BLOCK):
        os.lseek(fd, start, os.SEEK_SET)
        with taking_the_lane(1):
            read_on(fd, start)
        read_on(os.dup(fd), start + 200)
        if (child := os.fork()) == 0:
            read_on_after_exec(fd, start + 400)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        command = [sys.executable, __file__, "read_on_after_exec", str(fd), str(start + 600)]
        subprocess.run(command, pass_fds=[fd], check=True)
        read_on(fd, start + 800)


def shared_position():
    """Threads that read one descriptor get each piece once."""
    fd = os.open("1", DIRECT)
    piece = 3 * BLOCK + 8
    pieces = []

    def drain(_):
        while data := os.read(fd, piece):
            pieces.append(data)

    with taking_the_lane(5), ThreadPoolExecutor(6) as pool:
        list(pool.map(drain, range(6)))
    pieces.sort(key=lambda data: int.from_bytes(data[:4], "little"))
    assert b"".join(pieces) == contents(1, 0, SIZE)
    assert os.lseek(fd, 0, os.SEEK_CUR) == SIZE


def threads():
    fds = {tag: os.open(str(tag), DIRECT) for tag in (1, 2)}
    with taking_the_lane(100), ThreadPoolExecutor(40) as pool:
        list(pool.map(lambda n: read_at_random(fds[1 + n % 2], 1 + n % 2, seed=n), range(40)))


def reuse(elsewhere):
    """`elsewhere` is on another mount, and has the inode number of file 1 and the tag 3."""
    fd = os.open("1", DIRECT)
    twin = os.dup(fd)
    for close in (
        lambda: libc.fclose(ctypes.c_void_p(libc.fdopen(fd, b"r"))),
        lambda: libc.close_range(fd, fd, 0),
        lambda: None,
    ):
        for name, tag in (("2", 2), (elsewhere, 3)):
            os.dup2(twin, fd)
            read_until_on_the_lane(fd, 1)
            other = os.open(name, DIRECT)
            close()
            # Not through the library.
            libc["__dup2"](other, fd)
            read_at_random(fd, tag)
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    os.dup2(reader, fd)
    assert os.read(fd, BLOCK) == b"piped"


def reuse_of_an_inode():
    numbers = set()
    for tag in range(10, 16):
        Path("new").write_bytes(contents(tag, 0, SIZE))
        numbers.add(os.stat("new").st_ino)
        with opened("new", DIRECT) as fd:
            read_until_on_the_lane(fd, tag)
        os.unlink("new")
        time.sleep(0.05)
    assert len(numbers) < 6


def writers():
    fd = os.open("1", DIRECT)
    read_until_on_the_lane(fd, 1)
    with opened("1", os.O_RDWR) as writer:
        address = long(-1)
        libc.mmap.restype = long
        address.value = libc.mmap(None, long(SIZE), 3, mmap.MAP_SHARED, writer, long(0))
    # Closed, but still a writer. Only the kernel has these bytes.
    for tag in (4, 5):
        ctypes.memmove(address.value, contents(tag, 0, SIZE), SIZE)
        with taking_the_lane(0, 0):
            read_at_random(fd, tag)
    ctypes.memmove(address.value, contents(6, 0, SIZE), SIZE)
    libc.munmap(address, long(SIZE))
    read_until_on_the_lane(fd, 6)

    with opened("1", os.O_WRONLY) as writer, taking_the_lane(0, 0):
        os.write(writer, contents(7, 0, SIZE))
        read_at_random(fd, 7)
    read_until_on_the_lane(fd, 7)
    os.truncate("1", BLOCK)
    assert {os.pread(fd, 9, offset) for offset in scattered(3, SIZE)} == {b""}
    os.truncate("1", SIZE)
    with taking_the_lane(1):
        assert {os.pread(fd, 9, offset) for offset in scattered(50, SIZE)} == {bytes(9)}


def ordinary_work():
    with taking_the_lane(0, 0), opened("1", os.O_RDONLY) as fd:
        assert b"".join(iter(lambda: os.read(fd, 3000), b"")) == contents(1, 0, SIZE)
        read_at_random(fd, 1, 200)
    fd = os.open("2", os.O_RDONLY)
    # Another number, since that one is resting.
    fd = os.dup(fd)
    with taking_the_lane(95):
        read_at_random(fd, 2, 100)
    # What is read twice goes into the kernel's cache.
    with taking_the_lane(90):
        read_at_random(fd, 2, 100)
    with taking_the_lane(0, 8):
        read_at_random(fd, 2, 100)


def repeats_of_most_of_a_file():
    """A few of them bring in all that is around them."""
    fd = os.open("1", os.O_RDONLY)
    offsets = scattered(SIZE // BLOCK - 2, SIZE, step=BLOCK)
    for least, most in ((1000, None), (20, 400), (0, 20)):
        with taking_the_lane(least, most):
            for offset in offsets:
                assert os.pread(fd, BLOCK, offset) == contents(1, offset, BLOCK)


def as_a_stranger():
    """The kernel does not tell this user what it has cached."""
    with calls.as_user(65534):
        cold, warm = (os.open(name, os.O_RDONLY) for name in "12")
    Path("2").read_bytes()
    with taking_the_lane(100), calls.as_user(65534):
        read_at_random(cold, 1, 200)
    with taking_the_lane(0, 10), calls.as_user(65534):
        read_at_random(warm, 2, 200)


def pause(least):
    fd = os.open("1", DIRECT)
    read_at_random(fd, 1, 3)
    print("reading", flush=True)
    sys.stdin.readline()
    with taking_the_lane(int(least)):
        read_at_random(fd, 1, seed=1)


def waking(cpu):
    os.sched_setaffinity(0, {int(cpu)})
    fd = os.open("1", DIRECT)
    read_at_random(fd, 1, 3)
    maps = Path("/proc/self/maps").read_text().splitlines()
    (start,) = [int(line.partition("-")[0], 16) for line in maps if "memfd:aiosfs-lane" in line]
    is_watched = ctypes.c_uint32.from_address(start + IS_WATCHED_AT)
    wants_watching = ctypes.c_uint32.from_address(start + WANTS_WATCHING_AT)
    wait_until(lambda: not wants_watching and not is_watched, "the worker to sleep")
    # With a bad buffer the ordinary read never reaches the daemon, so the wish stays to be seen.
    assert libc.pread(fd, long(8), long(BLOCK), long(4 * BLOCK)) == -1
    assert wants_watching
    read_at_random(fd, 1, 1, seed=1)
    wait_until(lambda: not wants_watching, "the worker to watch")


def for_ever():
    fd = os.open("1", DIRECT)
    read_until_on_the_lane(fd, 1)
    print("reading", flush=True)
    with fails_with(errno.ENOTCONN, *calls.CUT_SHORT):
        while True:
            read_at_random(fd, 1)


def beside_fsx(program, settings, runs):
    """While fsx is stopped, or between its runs, the lane must show what the kernel does."""
    Path("fsx").touch()
    fd, plain = os.open("fsx", DIRECT), os.open("fsx", os.O_RDONLY)
    buffer = ctypes.create_string_buffer(BLOCK)

    numbers = itertools.cycle(range(100, 900))

    def compare(count, seed):
        # Under a number that is not resting.
        twin = os.dup2(fd, next(numbers))
        for offset in scattered(count, 4 << 20, seed, step=3 * BLOCK):
            found = os.pread(twin, BLOCK, offset)
            # This form is not the library's.
            length = libc["__pread64_nocancel"](plain, buffer, long(BLOCK), long(offset))
            assert found == buffer.raw[:length], f"at {offset}"

    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with taking_the_lane(1):
        for seed in range(int(runs)):
            command = [program, "-f", settings, "-N", "300", "-S", str(seed), "fsx"]
            fsx = os.posix_spawn(program, command, environment)
            while True:
                time.sleep(0.01)
                os.kill(fsx, signal.SIGSTOP)
                _, status = os.waitpid(fsx, os.WUNTRACED)
                if not os.WIFSTOPPED(status):
                    break
                try:
                    compare(10, time.time_ns())
                finally:
                    os.kill(fsx, signal.SIGCONT)
            assert status == 0
            for turn in range(3):
                compare(100, turn)
    assert counters(folder)["lane_declined"] > 0


globals()[sys.argv[1]](*sys.argv[2:])
