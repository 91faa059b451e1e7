"""lane_client.py CASE [ARGUMENT...]: runs under aiosfs-run, in a folder with files 1 and 2."""

import ctypes
import errno
import fcntl
import itertools
import mmap
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import calls
from harness.calls import fails_with, libc, opened
from harness.host import wait_until
from harness.image import Image
from harness.lane import BLOCK, FILE_BYTES, contents, counters, is_leased, locks_on, scattered

SIZE = FILE_BYTES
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
    deadline = time.monotonic() + 60
    for seed in itertools.count():
        before = counters(folder)["lane_reads"]
        read_at_random(fd, tag, 10, seed)
        if counters(folder)["lane_reads"] >= before + 10:
            return
        assert time.monotonic() < deadline, "the reads do not take the lane"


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
    offsets = iter(offset + 3 * BLOCK + 77 for offset in scattered(200, SIZE))
    fd = os.open("1", os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    read_until_on_the_lane(fd, 1)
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
    # The ticket outlives this descriptor, through its twin.
    os.dup(fd)
    libc["__dup2"](os.open("1", os.O_PATH), fd)
    for offset in scattered(5, SIZE):
        with fails_with(errno.EBADF):
            os.pread(fd, BLOCK, offset)


def overflow():
    libc["__pread_chk"](0, ctypes.create_string_buffer(9), long(9), long(0), long(8))


def read_on(fd, start):
    """The second follows no seek, and so goes the ordinary way."""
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
        read_until_on_the_lane(fd, 1)
        os.lseek(fd, start, os.SEEK_SET)
        with taking_the_lane(1, 1):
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

    read_until_on_the_lane(fd, 1)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(drain, range(6)))
    pieces.sort(key=lambda data: int.from_bytes(data[:4], "little"))
    assert b"".join(pieces) == contents(1, 0, SIZE)
    assert os.lseek(fd, 0, os.SEEK_CUR) == SIZE


def seek_beside_a_stream():
    """One process seeks and reads, while another reads on. They get each piece once."""
    fd = os.open("1", DIRECT)
    read_until_on_the_lane(fd, 1)
    has_sought, has_read = multiprocessing.Barrier(2), multiprocessing.Barrier(2)
    starts = scattered(200, SIZE) * 10

    def read_twice(seeks):
        pieces = []
        for start in starts:
            if seeks:
                # Else a process that loses every race would give up on the lane.
                os.pread(fd, BLOCK, start)
                os.lseek(fd, start, os.SEEK_SET)
            has_sought.wait(60)
            pieces.append([os.read(fd, BLOCK), os.read(fd, BLOCK)])
            has_read.wait(60)
        return pieces

    inbox, outbox = multiprocessing.Pipe()
    multiprocessing.Process(target=lambda: outbox.send(read_twice(False)), daemon=True).start()
    with taking_the_lane(len(starts) // 2):
        ours, theirs = read_twice(True), inbox.recv()
    for start, *pieces in zip(starts, ours, theirs, strict=True):
        expected = [contents(1, start + number * BLOCK, BLOCK) for number in range(4)]
        assert sorted(itertools.chain(*pieces)) == sorted(expected), f"from {start}"


def large_and_direct():
    plain, direct = os.open("1", os.O_RDONLY), os.open("2", DIRECT)
    os.posix_fadvise(plain, 0, 0, os.POSIX_FADV_RANDOM)
    read_until_on_the_lane(plain, 1)
    read_until_on_the_lane(direct, 2)
    for offset, length in ((BLOCK, 5 << 20), (999, (3 << 20) + 1), (SIZE - BLOCK, BLOCK)):
        with taking_the_lane(2, 2):
            assert calls.read_aligned(direct, length, offset) == contents(2, offset, length)
            assert os.pread(direct, length, offset) == contents(2, offset, length)
    with taking_the_lane(1, 1):
        assert os.pread(plain, 6 << 20, 7 * BLOCK + 1) == contents(1, 7 * BLOCK + 1, 6 << 20)


def no_new_descriptor():
    fd = os.open("1", DIRECT)
    before = os.listdir("/proc/self/fd")
    read_until_on_the_lane(fd, 1)
    assert os.listdir("/proc/self/fd") == before
    os.closerange(fd + 1, 1 << 16)
    with taking_the_lane(40):
        read_at_random(fd, 1)


def short_lived_threads():
    fd = os.open("1", DIRECT)
    read_until_on_the_lane(fd, 1)
    with taking_the_lane(200):
        for seed in range(200):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(read_at_random, fd, 1, 1, seed).result()
    assert Path("/proc/self/maps").read_text().count("io_uring") < 20


def threads():
    fds = {tag: os.open(str(tag), DIRECT) for tag in (1, 2)}
    for tag, fd in fds.items():
        read_until_on_the_lane(fd, tag)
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
    assert {os.pread(fd, 9, offset) for offset in scattered(50, SIZE)} == {bytes(9)}


def like_the_kernel(*names):
    """Prints how many reads of each file took the lane."""
    for name in names:
        with opened(name, DIRECT) as fd:
            expected = Path(name).read_bytes()
            before = counters(folder)["lane_reads"]
            # By then an image is at rest, and the client may open it.
            time.sleep(0.05)
            for offset in [*range(0, len(expected), 1000)] * (1 + 20 * BLOCK // len(expected)):
                assert os.pread(fd, 3000, offset) == expected[offset:][:3000], f"{name} {offset}"
            print(counters(folder)["lane_reads"] - before)


def ordinary_work():
    with taking_the_lane(0, 0), opened("1", os.O_RDONLY) as fd:
        assert b"".join(iter(lambda: os.read(fd, 3000), b"")) == contents(1, 0, SIZE)
        read_at_random(fd, 1, 200)


def repeats():
    """A few stay on the lane. When most reads are repeats, the kernel gets the file."""
    fd = os.open("1", os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    read_until_on_the_lane(fd, 1)
    offsets = [offset + 4 * BLOCK for offset in scattered(250, SIZE)]
    with taking_the_lane(270):
        for number, offset in enumerate(offsets):
            for place in [offset, offsets[number - 9]][: 1 + (number % 8 == 7)]:
                assert os.pread(fd, BLOCK, place) == contents(1, place, BLOCK)
    offsets = scattered(SIZE // BLOCK - 2, SIZE, step=BLOCK)
    for least, most in ((1000, None), (0, 400), (0, 100), (0, 40)):
        with taking_the_lane(least, most):
            for offset in offsets:
                assert os.pread(fd, BLOCK, offset) == contents(1, offset, BLOCK)


def as_a_stranger(takes_lane):
    """The kernel does not tell this user what it has cached."""
    Path("2").read_bytes()
    with calls.as_user(65534):
        cold, warm = (os.open(name, os.O_RDONLY) for name in "12")
    with taking_the_lane(*((100,) if int(takes_lane) else (0, 0))), calls.as_user(65534):
        read_at_random(cold, 1, 250)
    with taking_the_lane(0, 10), calls.as_user(65534):
        read_at_random(warm, 2, 200)


def can_unmount(path):
    return (
        subprocess.run(["umount", path], user=0, capture_output=True, check=False).returncode == 0
    )


def giving_up_root(source):
    """While some threads read and another is idle. Whoever holds the source keeps a mount busy."""
    fd = os.open("1", DIRECT)
    descriptors = len(os.listdir("/proc/self/fd"))
    may_end = threading.Event()

    def read_on_and_on():
        while not may_end.is_set():
            calls.read_aligned(fd, 4 << 20, BLOCK)

    with ThreadPoolExecutor(1) as idle, ThreadPoolExecutor(3) as busy:
        for _ in range(10):
            subprocess.run(["mount", "--bind", source, source], check=True)
            idle.submit(read_until_on_the_lane, fd, 1).result()
            assert not (Path(source).is_block_device() and can_unmount(source))
            read_until_on_the_lane(fd, 1)
            may_end.clear()
            readers = [busy.submit(read_on_and_on) for _ in range(3)]
            time.sleep(0.02)
            with calls.as_user(65534):
                may_end.set()
                assert [reader.result() for reader in readers] == [None] * 3
                wait_until(lambda: can_unmount(source), "every thread to close the source")
            assert len(os.listdir("/proc/self/fd")) == descriptors
    with taking_the_lane(0, 0), calls.as_user(65534):
        assert "SYSV" not in Path("/proc/self/maps").read_text()
        read_at_random(fd, 1, 200)


def holding_a_lock_on(source):
    """Closing any descriptor of a file drops the process's locks on it."""
    with opened(source, os.O_RDONLY) as locked, opened("1", DIRECT) as fd:
        fcntl.lockf(locked, fcntl.LOCK_SH, 1000)
        read_at_random(fd, 1)
        assert any(line.endswith(" 0 999") for line in locks_on(source))


def locking_later(source, function):
    """This thread has opened the source already, and the next has yet to."""
    with opened(source, os.O_RDWR) as locked, opened("1", DIRECT) as fd:
        read_until_on_the_lane(fd, 1)
        if function == "fcntl":
            fcntl.lockf(locked, fcntl.LOCK_SH, 1000)
        else:
            os.lockf(locked, os.F_TLOCK, 1000)
        read_at_random(fd, 1)
        with ThreadPoolExecutor() as pool:
            pool.submit(read_at_random, fd, 1).result()
        assert any(line.endswith(" 0 999") for line in locks_on(source))


def watched_by_a_thread():
    fd = os.open("1", DIRECT)
    is_done = threading.Event()

    def watch():
        numbers = set()
        while not is_done.is_set():
            numbers.add(number := os.dup(fd))
            os.close(number)
        return numbers

    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        read_until_on_the_lane(fd, 1)
        watcher = pool.submit(watch)
        try:
            with taking_the_lane(1000):
                for seed in range(200):
                    with ThreadPoolExecutor(1) as newcomer:
                        newcomer.submit(read_at_random, fd, 1, 10, seed).result()
        finally:
            is_done.set()
        assert len(watcher.result()) == 1


def without_a_free_descriptor():
    """So a thread that takes the lane has not had one, however briefly."""
    fd = os.open("1", DIRECT)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        with fails_with(errno.EMFILE):
            while True:
                os.dup(fd)
        pool.submit(read_until_on_the_lane, fd, 1).result()


def with_a_second_thread(case, *arguments):
    with ThreadPoolExecutor() as pool:
        pool.submit(globals()[case], *arguments).result()


def into_a_mapping(image):
    """The buffer's first use reads file 2, whose access time then wakes the image."""
    fd = os.open("1", DIRECT)
    with opened("2", os.O_RDONLY) as other:
        libc.mmap.restype = long
        address = long(libc.mmap(None, long(SIZE), 3, mmap.MAP_PRIVATE, other, long(0)))
    read_until_on_the_lane(fd, 1)
    assert libc.pread(fd, address, long(BLOCK), long(9 * BLOCK)) == BLOCK
    assert ctypes.string_at(address.value, BLOCK) == contents(1, 9 * BLOCK, BLOCK)
    if not is_leased(image):
        assert not Image(image).needs_recovery()


def without_the_lane():
    with taking_the_lane(0, 0), opened("1", DIRECT) as fd:
        for _ in range(5):
            read_at_random(fd, 1, 200)
            time.sleep(0.02)


def linger():
    """Takes the lane and leaves the mount, and then does the same again for each line."""
    root = Path.cwd()
    os.chdir("/")
    while True:
        with opened(root / "1", DIRECT) as fd:
            os.dup2(fd, folder)
            read_until_on_the_lane(fd, int.from_bytes(os.pread(fd, 4, 4), "little"))
            os.dup2(sys.stdin.fileno(), folder)
        print("idle", flush=True)
        if not sys.stdin.readline():
            return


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


globals()[sys.argv[1]](*sys.argv[2:])
