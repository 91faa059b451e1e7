"""Programs under aiosfs-run read what they would have read without it."""

import os
import signal
from pathlib import Path

import pytest

from harness import calls
from harness.host import AIOSCTL, AIOSFS_RUN, KIB, PROGRAMS, SCRIPTS, WITHOUT_IO_URING, run
from harness.lane import BLOCK, contents
from harness.lane_lab import CLIENT, client, cold_mount, on_each_medium


@on_each_medium
@pytest.mark.parametrize(
    "case",
    [
        *("every_form", "errors_and_ends", "large_and_direct", "no_new_descriptor"),
        *("position", "shared_position", "seek_beside_a_stream", "threads", "short_lived_threads"),
        *("reuse_of_an_inode", "writers", "ordinary_work", "repeats", "watched_by_a_thread"),
        "without_a_free_descriptor",
    ],
)
def test_a_client(lab, case, medium):
    mount = cold_mount(lab, medium)
    run(*CLIENT, case, cwd=mount.root)
    mount.unmount()


@pytest.mark.parametrize("case", ["threads", "writers"])
def test_a_client_with_small_blocks_and_the_kernels_write_cache(lab, transport, case):
    options = f"transport={transport},writeback_cache,workers=4,cache_size=8M"
    mount = cold_mount(lab, options=options, block=1024, losetup=["--sector-size=1024"])
    run(*CLIENT, case, cwd=mount.root)
    lab.verify(mount)


@pytest.mark.parametrize(
    "options",
    [
        *("ro", "lane=busy", "poll=off", "backend=sync", "preload=off"),
        *("pool=off", "lazy_insert=off", "fixedbufs=off"),
    ],
)
def test_a_client_under_each_switch(lab, options):
    mount = cold_mount(lab, options=options)
    run(*CLIENT, "large_and_direct", cwd=mount.root)


@pytest.mark.parametrize("options", ["", "ro"])
def test_a_threaded_client_reads_an_image_that_the_host_has_not_cached(lab, options):
    mount = cold_mount(lab, "image", options, offset=36 * KIB)
    with calls.opened(mount.source, os.O_RDONLY) as fd:
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    run(*CLIENT, "with_a_second_thread", "large_and_direct", cwd=mount.root)
    assert mount.counters()["lane_declined"] == 0


def test_a_client_that_may_not_use_io_uring(lab):
    run(WITHOUT_IO_URING, *CLIENT, "large_and_direct", cwd=cold_mount(lab).root)


@on_each_medium
def test_a_volume_that_starts_inside_its_source(lab, medium):
    run(*CLIENT, "large_and_direct", cwd=cold_mount(lab, medium, offset=36 * KIB).root)


@on_each_medium
def test_holes_unwritten_extents_and_inline_data(lab, medium):
    image = lab.image(block=1024, features="inline_data", garbage=True)
    with lab.kernel(image) as root:
        (root / "inline").write_bytes(contents(1, 0, 100))
        for name in ("holes", "unwritten"):
            with calls.opened(root / name) as fd:
                if name == "unwritten":
                    calls.fallocate(fd, 0, 0, 400 * KIB)
                for offset in range(0, 400 * KIB, 20 * KIB):
                    os.pwrite(fd, contents(1, offset, 14 * KIB), offset)
    mount = lab.mount_on(medium, image, "noatime")
    shown = run(*CLIENT, "like_the_kernel", "inline", "holes", "unwritten", cwd=mount.root)
    assert [int(taken) > 0 for taken in shown.stdout.split()] == [False, True, True]


@pytest.mark.parametrize("options", ["", "data=journal"])
def test_data_that_is_not_yet_in_its_place(lab, options):
    """An fsync may leave small writes in the log, and a close leaves them in the daemon."""
    mount = lab.mount_on("device", lab.image(garbage=True), f"commit=600,{options}")
    with calls.opened(mount.root / "logged") as fd:
        for offset in range(0, 40 * BLOCK, BLOCK):
            os.write(fd, contents(1, offset, BLOCK))
            os.fsync(fd)
    (mount.root / "dirty").write_bytes(contents(2, 0, 40 * BLOCK))
    assert mount.counters()["checkpoints"] == 0
    run(*CLIENT, "like_the_kernel", "logged", "dirty", cwd=mount.root)
    run(AIOSCTL, "sync", mount.root)
    shown = run(*CLIENT, "like_the_kernel", "logged", "dirty", cwd=mount.root)
    assert min(map(int, shown.stdout.split())) > 100


def test_descriptors_that_are_reused_unseen(lab):
    mount, other = cold_mount(lab), cold_mount(lab, tags=(3, 3))
    assert (mount.root / "1").stat().st_ino == (other.root / "1").stat().st_ino
    run(*CLIENT, "reuse", other.root / "1", cwd=mount.root)
    assert other.counters()["lane_reads"] > 0


@pytest.mark.parametrize(
    ("call", "is_elsewhere"),
    [("pread", False), ("pread", True), ("read", False), ("threaded-read", False)],
)
def test_descriptors_that_are_swapped_during_a_read(lab, call, is_elsewhere):
    mount = cold_mount(lab)
    other = cold_mount(lab, tags=(3, 3)).root / "1" if is_elsewhere else mount.root / "2"
    run(AIOSFS_RUN, PROGRAMS / "swapped_reader", call, mount.root / "1", other)
    assert mount.counters()["lane_reads"] > 20


def test_a_child_of_a_raw_fork_waits_for_no_reader_of_its_parent(lab):
    mount = cold_mount(lab, "image", "ro")
    run("timeout", "-s", "KILL", 100, AIOSFS_RUN, PROGRAMS / "forking_reader", mount.root / "1")
    assert mount.counters()["lane_reads"] > 100


def test_fortified_forms_still_stop_an_overflow():
    assert run(*CLIENT, "overflow", check=False).returncode == -signal.SIGABRT


@on_each_medium
def test_signals_jumps_and_cancellation_leave_the_lane_working(lab, medium):
    mount = cold_mount(lab, medium, "noatime")
    with client(mount, AIOSFS_RUN, PROGRAMS / "interrupted_reader", "1") as child:
        before = mount.counters()["lane_reads"]
        child.communicate(b"\n", timeout=60)
    assert child.returncode == 0
    assert before > 0
    assert mount.counters()["lane_reads"] - before > 500


@pytest.mark.parametrize("options", ["lane=on", "lane=off"])
def test_fio_sqlite_and_git(lab, options):
    mount = lab.mount_on("device", lab.image(), options)
    run(AIOSFS_RUN, SCRIPTS / "lane_programs.sh", "write", mount.root)
    mount.remount()
    run(AIOSFS_RUN, SCRIPTS / "lane_programs.sh", "read", mount.root)
    counters = mount.counters()
    assert counters["lane_reads"] > 100 if options == "lane=on" else counters["lane_reads"] == 0
    assert counters["lane_read_bytes"] >= counters["lane_reads"] * 512
    lab.verify(mount)


def test_other_programs_and_filesystems_run_as_usual(lab):
    assert run(AIOSFS_RUN, PROGRAMS / "static_cat", input="text").stdout == "text"
    with lab.kernel(lab.image()) as root:
        for step in ("write", "read"):
            run(AIOSFS_RUN, SCRIPTS / "lane_programs.sh", step, root)


def test_the_launcher(lab):
    for command, status, words in (
        ([], 125, "usage"),
        (["--bad"], 125, "usage"),
        (["absent"], 127, "cannot run absent"),
        ([lab.folder], 126, "Permission denied"),
        (["--", "sh", "-c", "echo own >&2; exit 7"], 7, "own"),
    ):
        result = run(AIOSFS_RUN, *command, check=False)
        assert (result.returncode, words in result.stderr) == (status, True)
    # In tools/check, this is a program built with AddressSanitizer.
    assert "aiosctl" in run(AIOSFS_RUN, AIOSCTL, "--version").stdout
    environment = os.environ | {
        "LD_PRELOAD": "libm.so.6",
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    shown = run(AIOSFS_RUN, AIOSFS_RUN, "printenv", "LD_PRELOAD", env=environment).stdout
    assert [Path(path).name for path in shown.strip().split(":")] == [
        "libm.so.6",
        "libaiosfs-lane.so",
    ]
