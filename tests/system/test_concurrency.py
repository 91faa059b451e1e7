"""Many callers at once, on several workers and a small cache."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import calls
from harness.calls import assert_holds, noise, opened
from harness.host import KIB, MIB

THREADS = 8


@pytest.fixture
def mount(lab, transport, medium):
    image = lab.image(128 * MIB, block=1024, mke2fs=["-J", "size=2"], garbage=True)
    options = f"transport={transport},workers=16,cache_size=8M"
    return lab.mount_on(medium, image, options)


def in_threads(job):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(job, range(THREADS)))


def test_writers_share_the_pages_of_one_file(lab, mount):
    piece, pieces = 3001, 4000
    data = noise(piece * pieces)

    def write_share(thread):
        numbers = list(range(thread, pieces, THREADS))
        random.Random(thread).shuffle(numbers)
        with opened(mount.root / "file") as fd:
            for count, number in enumerate(numbers):
                os.pwrite(fd, data[number * piece : (number + 1) * piece], number * piece)
                if count % 100 == 0:
                    os.fdatasync(fd)

    in_threads(write_share)
    mount.remount()
    assert_holds(mount.root / "file", data)
    lab.verify(mount)


def test_bulk_writers_stream_beside_small_fsyncs(lab, mount):
    data, record = noise(12 * MIB), noise(1000)
    streaming = set(range(1, THREADS, 2))

    def stream_or_sync(thread):
        with opened(mount.root / str(thread)) as fd:
            if thread in streaming:
                try:
                    for offset in range(0, len(data), 300 * KIB):
                        os.write(fd, data[offset : offset + 300 * KIB])
                finally:
                    streaming.remove(thread)
                return data
            records = 0
            while streaming:
                os.write(fd, record)
                os.fsync(fd)
                records += 1
            return record * records

    written = in_threads(stream_or_sync)
    mount.remount()
    for thread, expected in enumerate(written):
        assert_holds(mount.root / str(thread), expected)
    lab.verify(mount)


def test_direct_and_buffered_writers_share_one_file(lab, mount):
    piece, pieces = 8 * KIB, 256
    with opened(mount.root / "file") as fd:
        os.write(fd, bytes(piece * pieces // 2))

    def rewrite_and_read(thread):
        dice = random.Random(thread)
        mine = range(thread, pieces, THREADS)
        with (
            opened(mount.root / "file") as buffered,
            opened(mount.root / "file", os.O_RDWR | os.O_DIRECT) as direct,
        ):
            for turn, number in enumerate(dice.choices(mine, k=150)):
                data = noise(piece, turn * pieces + number)
                os.pwrite(dice.choice([buffered, direct]), data, number * piece)
                if turn % 10 == 0:
                    os.fsync(direct)
                assert calls.read_aligned(direct, piece, number * piece) == data

    in_threads(rewrite_and_read)
    lab.verify(mount)


def test_cold_readers_race_for_the_same_pages(mount):
    data = noise(16 * MIB)
    (mount.root / "file").write_bytes(data)
    mount.remount()

    def count_wrong_reads(_thread):
        # O_DIRECT keeps the kernel from merging the readers' requests.
        with opened(mount.root / "file", os.O_RDONLY | os.O_DIRECT) as fd:
            return sum(
                calls.read_aligned(fd, 32 * KIB, offset) != data[offset : offset + 32 * KIB]
                for offset in range(0, len(data), 32 * KIB)
            )

    assert in_threads(count_wrong_reads) == [0] * THREADS
    mount.unmount()


def test_a_reader_never_sees_a_blocks_next_owner(lab, mount):
    def recycle_or_read(thread):
        mark = bytes([1 + thread // 2])
        with opened(mount.root / str(mark[0])) as fd:
            for turn in range(60):
                if thread % 2:
                    os.pwrite(fd, mark * 256 * KIB, 0)
                    os.fsync(fd)
                    if turn % 2:
                        os.ftruncate(fd, 0)
                    else:
                        calls.fallocate(fd, calls.PUNCH_HOLE, 0, 256 * KIB)
                    continue
                for _ in range(10):
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                    foreign = os.pread(fd, 256 * KIB, 0).translate(None, mark + b"\0")
                    assert not foreign[:16]

    in_threads(recycle_or_read)
    lab.verify(mount)


def test_a_storm_of_namespace_changes(lab, mount):
    lost_races = {
        *(errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR),
        *(errno.EISDIR, errno.EINVAL, errno.EPERM),
    }
    operations = [
        lambda a, _: os.makedirs(a),
        lambda a, _: a.write_bytes(b"x" * 3000),
        lambda a, _: a.unlink(),
        lambda a, _: a.rmdir(),
        lambda a, _: os.listdir(a),
        lambda a, _: calls.fsync_path(a),
        lambda a, b: calls.rename(a, b, calls.EXCHANGE),
        os.rename,
        os.link,
    ]

    def storm(thread):
        dice = random.Random(thread)
        succeeded = 0
        for _ in range(600):
            a, b = (
                mount.root.joinpath(*dice.choices("abcd", k=dice.randint(1, 3))) for _ in range(2)
            )
            try:
                dice.choice(operations)(a, b)
                succeeded += 1
            except OSError as error:
                if error.errno not in lost_races:
                    raise
        return succeeded

    assert sum(in_threads(storm)) > 300
    lab.verify(mount)
