"""A listing that the kernel has cached is never shown once it is wrong."""

import ctypes
import mmap
import os
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import calls
from harness.calls import opened, read_entries
from harness.host import wait_until

SMALL_BUFFER = 512
OLD = 1_500_000_000


def read_on(fd):
    while entries := read_entries(fd, SMALL_BUFFER):
        yield from entries


def parent_as_listed(folder):
    with opened(folder, os.O_RDONLY) as fd:
        buffer = ctypes.create_string_buffer(4096)
        assert calls.libc.getdents64(fd, buffer, len(buffer)) == 48
        assert read_entries(fd, SMALL_BUFFER) == []
    assert buffer.raw[24 + 19 :].startswith(b"..\0")
    return int.from_bytes(buffer.raw[24:32], "little")


@pytest.mark.parametrize("flags", [0, calls.EXCHANGE])
def test_a_moved_folder_lists_its_new_parent(root, flags):
    for name in ("a/one", "b/two"):
        (root / name).mkdir(parents=True)
        assert parent_as_listed(root / name) == (root / name).parent.stat().st_ino
    calls.rename(root / "a/one", root / "b/two", flags)
    for folder in root.glob("[ab]/*"):
        assert parent_as_listed(folder) == folder.parent.stat().st_ino


@pytest.fixture
def folder(root):
    (root / "folder").mkdir()
    for number in range(400):
        (root / "folder" / str(number)).touch()
    return root / "folder"


def test_one_reader_does_not_complete_a_stale_listing_under_another(folder):
    with opened(folder, os.O_RDONLY) as early:
        early_entries = read_on(early)
        gone = [next(early_entries) for _ in range(200)][-1][0]
        (folder / gone).unlink()
        with opened(folder, os.O_RDONLY) as late:
            late_entries = read_on(late)
            names = [next(late_entries)[0]]
            list(early_entries)
            names += (name for name, _ in late_entries)
    assert sorted(names) == sorted({".", "..", *map(str, range(400))} - {gone})


def test_a_seek_does_not_land_in_a_stale_listing(folder):
    with opened(folder, os.O_RDONLY) as fd:
        entries = list(read_on(fd))
    (folder / entries.pop()[0]).unlink()
    with opened(folder, os.O_RDONLY) as fd:
        os.lseek(fd, entries[9][1], os.SEEK_SET)
        assert list(read_on(fd)) == entries[10:]


def test_a_listing_moves_the_access_time_whenever_that_is_due(folder):
    os.listdir(folder)
    os.utime(folder, ns=(OLD, folder.stat().st_mtime_ns))
    os.listdir(folder)
    assert folder.stat().st_atime > OLD


def test_under_strictatime_every_listing_moves_it(lab):
    root = lab.mount(lab.image(), "strictatime").root
    times = set()
    for _ in range(3):
        os.listdir(root)
        times.add(root.stat().st_atime_ns)
    assert len(times) == 3


@pytest.mark.parametrize("left", [125, 126, 127, 254])
def test_a_reader_goes_on_after_its_place_has_left_the_cache(root, left):
    """With the dots, 126 or 254 short names fill whole pages of it."""
    folder = root / "folder"
    folder.mkdir()
    for number in range(left + 5):
        (folder / str(number)).touch()
    os.listdir(folder)
    with opened(folder, os.O_RDONLY) as fd:
        for name, _ in read_entries(fd, 7 * 24)[2:]:
            (folder / name).unlink()
        expected = os.listdir(folder)
        assert len(expected) == left
        assert [name for name, _ in read_on(fd)] == expected


def start_until_it_waits(pool, call, *arguments):
    """Returns once the call sleeps in the kernel for something other than Python's locks."""
    threads = queue.Queue()

    def begin():
        threads.put(threading.get_native_id())
        return call(*arguments)

    future = pool.submit(begin)
    channel = Path(f"/proc/{threads.get()}/wchan")
    wait_until(lambda: not re.match("0|.*futex", channel.read_text()), "the call to wait")
    return future


def test_a_temporary_file_beside_a_listing_that_faults_on_the_mount(lab, medium):
    """The kernel does not lock the folder for it, and the listing holds a page of the cache."""
    mount = lab.mount_on(medium, lab.image(), "workers=1")
    folder = mount.root / "folder"
    folder.mkdir()
    (mount.root / "buffer").touch()
    os.truncate(mount.root / "buffer", mmap.PAGESIZE)
    with (
        opened(mount.root / "buffer") as backing,
        mmap.mmap(backing, 0, mmap.MAP_PRIVATE) as to,
        opened(folder, os.O_RDONLY) as fd,
        ThreadPoolExecutor() as pool,
    ):
        address = ctypes.c_long(ctypes.addressof(ctypes.c_char.from_buffer(to)))
        os.listdir(folder)
        os.stat(folder)
        with mount.paused():
            made = start_until_it_waits(pool, os.open, folder, os.O_TMPFILE | os.O_WRONLY)
            listed = start_until_it_waits(pool, calls.libc.getdents64, fd, address, len(to))
        os.close(made.result())
        assert listed.result() == 48
