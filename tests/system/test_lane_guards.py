"""The fast lane gives nobody new access, and no client can disturb the daemon or an ending."""

import ctypes
import errno
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import lane
from harness.calls import CUT_SHORT, as_user, assert_holds, fails_with, libc, noise, opened
from harness.host import (
    AIOSFS,
    AIOSFS_RUN,
    MIB,
    NOBODY,
    PROGRAMS,
    cpu_ticks,
    process_state,
    run,
    wait_until,
)
from harness.image import Image
from harness.lane import FILE_BYTES, contents
from harness.lane_lab import (
    CLIENT,
    READERS,
    client,
    cold_mount,
    image_with_files,
    on_each_medium,
    stalled_reader,
)

SHM_RDONLY = 0o10000
libc.shmat.restype = ctypes.c_long


def segments_of(mount):
    """Each one's id and size, the maps first."""
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    found = [(int(row[1]), int(row[3])) for row in rows if int(row[4]) == mount.pid]
    return sorted(found, key=lambda segment: -segment[1])


def can_attach(segment, flags):
    address = libc.shmat(segment, None, flags)
    return address != -1 and libc.shmdt(ctypes.c_long(address)) == 0


def test_only_a_file_without_writers_gets_a_ticket(lab):
    assert segments_of(lab.mount(lab.image(), "lane=off")) == []
    mount = cold_mount(lab)
    for name, flags, code in (
        (".", os.O_RDONLY, errno.ENOTTY),
        ("1", os.O_PATH, errno.EBADF),
        ("1", os.O_WRONLY, errno.EAGAIN),
        ("1", os.O_RDWR, errno.EAGAIN),
    ):
        with opened(mount.root / name, flags) as fd, fails_with(code):
            lane.get_ticket(fd)
    with opened(mount.root / "2", os.O_RDONLY) as fd:
        assert lane.get_ticket(fd) == segments_of(mount)[0][0]


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "is_readable"),
    [(0o644, 0o755, True), (0o640, 0o755, False), (0o644, 0o750, False)],
)
def test_a_stranger_gets_what_the_source_would_give(lab, file_mode, folder_mode, is_readable):
    image = Image(image_with_files(lab).path.rename(lab.new_folder("private") / "image"))
    image.path.chmod(file_mode)
    image.path.parent.chmod(folder_mode)
    mount = lab.mount(image, "ro,kernel,allow_other")
    run(*CLIENT, "as_a_stranger", int(is_readable), cwd=mount.root)
    (maps, _), (notes, _) = segments_of(mount)
    with as_user(NOBODY):
        rights = can_attach(maps, SHM_RDONLY), can_attach(notes, 0), can_attach(maps, 0)
    assert rights == (is_readable, is_readable, False)


@on_each_medium
def test_a_program_that_gives_up_root_gives_up_the_source(lab, medium):
    mount = cold_mount(lab, medium, "ro,allow_other")
    mount.image.path.chmod(0o600)
    run("unshare", "-m", *CLIENT, "giving_up_root", os.fspath(mount.source), cwd=mount.root)


@on_each_medium
def test_a_program_keeps_its_lock_on_the_source(lab, medium):
    mount = cold_mount(lab, medium, "ro")
    run(*CLIENT, "holding_a_lock_on", os.fspath(mount.source), cwd=mount.root)


@on_each_medium
@pytest.mark.parametrize("function", ["fcntl", "lockf"])
def test_a_program_keeps_a_lock_that_it_takes_on_the_lane(lab, medium, function):
    mount = cold_mount(lab, medium, "ro")
    run(*CLIENT, "locking_later", os.fspath(mount.source), function, cwd=mount.root)


def test_a_mount_that_covers_its_own_image(lab):
    root = lab.new_folder()
    (root / "below").mkdir()
    run(AIOSFS, image_with_files(lab).path.rename(root / "below/image"), root, "-oallow_other")
    mount = lab.adopt(root / "below/image", root)
    run(*CLIENT, "without_the_lane", cwd=root, timeout=30)
    mount.unmount()


@pytest.mark.parametrize("impostor", ["image", "fifo", "nothing"])
def test_only_the_mounted_source_is_read(lab, impostor):
    mount = cold_mount(lab, "image", "ro")
    run(*CLIENT, "threads", cwd=mount.root)
    mount.image.path.rename(lab.new_path("moved"))
    if impostor == "image":
        image_with_files(lab, tags=(3, 3)).path.rename(mount.image.path)
    elif impostor == "fifo":
        os.mkfifo(mount.image.path)
    run(*CLIENT, "without_the_lane", cwd=mount.root)
    run(*CLIENT, "with_a_second_thread", "without_the_lane", cwd=mount.root)


@pytest.mark.parametrize("kind", READERS)
def test_an_image_that_is_replaced_during_a_read(lab, kind):
    mount = cold_mount(lab, "image", "ro")
    impostor = image_with_files(lab, tags=(3, 3))
    with stalled_reader(mount, kind) as child:
        impostor.path.rename(mount.image.path)
        assert child.communicate(b"\n", timeout=60)[0].split()[0] == b"100000000"


@pytest.mark.parametrize(("owner", "mode"), [(NOBODY, 0o755), (0, 0o775), (0, 0o757)])
def test_threads_do_not_trust_a_path_that_others_can_redirect(lab, owner, mode):
    image = Image(image_with_files(lab).path.rename(lab.new_folder("open") / "image"))
    image.path.chmod(0o644)
    os.chown(image.path.parent, owner, 0)
    image.path.parent.chmod(mode)
    mount = lab.mount(image, "ro")
    run(*CLIENT, "with_a_second_thread", "without_the_lane", cwd=mount.root)
    run(*CLIENT, "large_and_direct", cwd=mount.root)


def test_nonsense_in_the_notes_costs_only_time(lab):
    mount = cold_mount(lab)
    with client(mount, AIOSFS_RUN, PROGRAMS / "racing_reader", "buffered", "2") as child:
        wait_until(lambda: mount.counters()["lane_joins"], "the client to join")
        _, (notes, size) = segments_of(mount)
        address = ctypes.c_long(libc.shmat(notes, None, 0))
        while child.poll() is None:
            for nonsense in (noise(size), b"\xff" * size):
                ctypes.memmove(address.value, nonsense, size)
                mount.counters()
        libc.shmdt(address)
    assert child.returncode == 0
    lab.verify(mount)


@contextmanager
def lingering(mount, *, is_stopped):
    with client(mount, *CLIENT, "linger") as child:
        if is_stopped:
            child.send_signal(signal.SIGSTOP)
        yield child


@on_each_medium
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_client_outlives_an_unmount_and_the_next_mount(lab, medium, is_stopped):
    mount = cold_mount(lab, medium)
    with lingering(mount, is_stopped=is_stopped) as child:
        (mount.root / "1").write_bytes(contents(4, 0, FILE_BYTES))
        run("umount", mount.root)
        copy = mount.image.copy("copy")
        run("e2fsck", "-fn", mount.source)
        assert mount.wait() == 0
        with lab.kernel(mount.source) as root:
            assert_holds(root / "1", contents(4, 0, FILE_BYTES))
            (root / "1").write_bytes(contents(5, 0, FILE_BYTES))
        mount.start()
        child.send_signal(signal.SIGCONT)
        assert child.communicate(b"\n", timeout=60)[0] == b"idle\n"
        assert mount.counters()["lane_reads"] > 0
    copy.assert_clean()
    assert not copy.needs_recovery()


@pytest.mark.parametrize("ending", ["unmount", "crash"])
@pytest.mark.parametrize("threads", [[], ["with_a_second_thread"]], ids=READERS)
def test_an_idle_client_lets_go_of_the_device(lab, ending, threads):
    """Another came first, and can pass nothing on."""
    mount = cold_mount(lab)
    with lingering(mount, is_stopped=True) as first, client(mount, *CLIENT, *threads, "linger"):
        getattr(mount, ending)()
        first.kill()
        loop = lab.loops.pop()
        sequence = Path(f"/sys/block/{loop.name}/diskseq")
        before = sequence.read_text()
        run("losetup", "--detach", loop)
        # Another test may take the device as soon as it is free.
        wait_until(lambda: sequence.read_text() != before, "the device to be free")


def test_the_daemon_waits_a_moment_for_a_client_to_let_go(lab):
    mount = cold_mount(lab)
    with lingering(mount, is_stopped=True) as child:
        wait_until(lambda: process_state(child.pid) == "T", "the client to stop")
        began = time.monotonic()
        mount.unmount()
        assert time.monotonic() - began >= 0.5


@pytest.mark.parametrize("threads", [[], ["with_a_second_thread"]])
def test_an_image_is_whole_for_whoever_opens_it_beside_a_reader(lab, threads):
    mount = cold_mount(lab, "image")
    with client(mount, *CLIENT, *threads, "for_ever") as child:
        for turn in range(10):
            before = mount.counters()["lane_reads"]
            wait_until(lambda seen=before: mount.counters()["lane_reads"] > seen, "the lane")
            (mount.root / "new").write_bytes(noise(MIB, turn))
            copy = mount.image.copy(f"copy{turn}")
            assert not copy.needs_recovery()
            with lab.kernel(copy, "ro") as root:
                assert_holds(root / "new", noise(MIB, turn))
        assert child.poll() is None
    lab.verify(mount)


def test_a_fault_on_the_buffer_costs_no_lease(lab):
    mount = cold_mount(lab, "image")
    run(*CLIENT, "into_a_mapping", mount.image.path, cwd=mount.root)


STEPS = {
    "write": lambda root: (root / "new").write_bytes(noise(MIB)),
    "chmod": lambda root: (root / "new").chmod(0o600),
    "rename": lambda root: (root / "new").rename(root / "newer"),
    "read": lambda root: (root / "2").read_bytes(),
    "unlink": lambda root: (root / "2").unlink(),
}


@pytest.mark.parametrize("options", ["commit=600", "commit=600,ro,opens=always"])
def test_an_image_is_whole_for_whoever_copies_it_beside_a_stalled_read(lab, options):
    """The client has it open, so there is no lease to make the copy wait."""
    mount = cold_mount(lab, "image", options)
    with stalled_reader(mount) as child:
        if "ro" in options:
            mount.make_writable()
        for name, step in STEPS.items():
            step(mount.root)
            assert not lane.is_leased(mount.image.path)
            assert not mount.image.needs_recovery(), name
        copy = mount.image.copy("copy")
        assert mount.log().count("open in mid-read") == 1
        child.communicate(b"\n", timeout=60)
    copy.assert_clean()
    with lab.kernel(copy, "ro") as root:
        assert sorted(os.listdir(root)) == ["1", "lost+found", "newer"]
        assert_holds(root / "newer", noise(MIB))
    (mount.root / "later").mkdir()
    assert lane.is_leased(mount.image.path)
    run(*CLIENT, "no_new_descriptor", cwd=mount.root)
    lab.verify(mount)


@pytest.mark.parametrize("kind", READERS)
def test_a_client_that_was_killed_in_mid_read_is_given_time_to_close_the_image(lab, kind):
    """Another program's open stands in for its own, which may outlast it."""
    mount = cold_mount(lab, "image", "commit=600")
    with stalled_reader(mount, kind):
        pass

    def stays_awake():
        mount.root.touch()
        return mount.image.needs_recovery()

    with opened(mount.image.path, os.O_RDONLY):
        assert not stays_awake()
        wait_until(stays_awake, "a change that ends in no rest")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_next_mount_keeps_the_image_whole_beside_that_read_too(lab, number):
    first = cold_mount(lab, "image")
    with stalled_reader(first):
        os.kill(first.pid, number)
        first.wait()
        mount = lab.mount(first.image, "commit=600")
        (mount.root / "new").write_bytes(noise(MIB))
        assert not lane.is_leased(first.image.path)
        assert not first.image.needs_recovery()
        elsewhere = lab.mount(lab.image(), "commit=600")
        with opened(elsewhere.source, os.O_RDONLY):
            (elsewhere.root / "new").touch()
            assert elsewhere.source.needs_recovery()


@pytest.mark.parametrize("reason", ["quota", "ea_inode", "SOURCE_DATE_EPOCH"])
def test_an_image_has_no_lane_if_a_deletion_needs_its_lease(lab, monkeypatch, reason):
    if reason.isupper():
        monkeypatch.setenv(reason, "1700000000")
    mount = cold_mount(lab, "image", features="" if reason.isupper() else reason)
    run(*CLIENT, "without_the_lane", cwd=mount.root)


@pytest.mark.parametrize("kind", READERS)
def test_a_read_that_outlasts_the_daemon_leaves_the_image_closed(lab, kind):
    mount = cold_mount(lab, "image")
    with stalled_reader(mount, kind) as child:
        os.kill(mount.pid, signal.SIGTERM)
        assert mount.wait() == 0
        answer = child.communicate(b"\n", timeout=60)[0].decode().strip()
    assert getattr(errno, answer) in (errno.ENOTCONN, *CUT_SHORT)
    assert child.returncode == 0


@on_each_medium
def test_a_client_that_stops_in_mid_read_blocks_nobody(lab, medium):
    mount = cold_mount(lab, medium)
    with stalled_reader(mount):
        for name in "12":
            (mount.root / name).write_bytes(contents(4, 0, FILE_BYTES))
        os.kill(mount.pid, signal.SIGTERM)
        assert mount.wait() == 0
        # As any open file would, the client's keeps the kernel's claim on a device.
        mount.image.assert_clean()
        assert_holds(lab.mount(mount.image.copy("copy")).root / "1", contents(4, 0, FILE_BYTES))
        if medium == "image":
            mount.start()
            lab.verify(mount)


def test_a_paused_daemon_has_no_part_in_a_read(lab):
    mount = cold_mount(lab)
    with client(mount, *CLIENT, "for_ever") as child:
        with mount.paused():
            before = cpu_ticks(child.pid)
            wait_until(lambda: cpu_ticks(child.pid) > before + 10, "the client to go on")
        assert child.poll() is None
