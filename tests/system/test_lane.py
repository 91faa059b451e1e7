"""Programs under aiosfs-run read what they would have read without it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.host import (
    AIOSCTL,
    AIOSFS_RUN,
    FSX,
    MIB,
    PROGRAMS,
    SCRIPTS,
    cpu_ticks,
    run,
    wait_until,
)
from harness.lane import contents

CLIENT = [AIOSFS_RUN, sys.executable, SCRIPTS / "lane_client.py"]


def cold_mount(lab, options="lane=busy", tags=(1, 2), block=4096):
    """With lane=busy no read misses the lane for being late, however loaded the machine is."""
    source = lab.new_folder("files")
    for name, tag in zip("12", tags, strict=True):
        (source / name).write_bytes(contents(tag, 0, 8 * MIB))
    return lab.mount(lab.image(block=block, mke2fs=["-d", source]), f"kernel,{options}")


@contextmanager
def client(mount, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=mount.root, **pipes) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize(
    "case",
    [
        *("every_form", "errors_and_ends", "position", "shared_position", "threads"),
        *("reuse_of_an_inode", "writers", "ordinary_work", "as_a_stranger"),
        "repeats_of_most_of_a_file",
    ],
)
def test_a_client(lab, case):
    mount = cold_mount(lab)
    run(*CLIENT, case, cwd=mount.root)
    mount.unmount()


@pytest.mark.parametrize("case", ["threads", "writers"])
def test_a_client_with_small_blocks_and_the_kernels_write_cache(lab, transport, case):
    options = f"lane=busy,transport={transport},writeback_cache,workers=4,cache_size=8M"
    mount = cold_mount(lab, options, block=1024)
    run(*CLIENT, case, cwd=mount.root)
    lab.verify(mount)


def test_a_client_on_a_block_device(lab):
    """Unlike other FUSE mounts, its files have the device's own number."""
    source = lab.new_folder("files")
    (source / "1").write_bytes(contents(1, 0, 8 * MIB))
    mount = lab.mount(lab.loop(lab.image(mke2fs=["-d", source])), "kernel,lane=busy")
    run(*CLIENT, "every_form", cwd=mount.root)
    assert mount.counters()["lane_reads"] > 0
    mount.unmount()


def test_descriptors_that_are_reused_unseen(lab):
    mount, other = cold_mount(lab), cold_mount(lab, tags=(3, 3))
    assert (mount.root / "1").stat().st_ino == (other.root / "1").stat().st_ino
    run(*CLIENT, "reuse", other.root / "1", cwd=mount.root)
    assert other.counters()["lane_reads"] > 0


@pytest.mark.parametrize(
    ("call", "swap", "is_elsewhere"),
    [
        ("pread", "raw", False),
        ("pread", "libc", True),
        ("read", "libc", False),
        ("read", "raw", False),
    ],
)
def test_descriptors_that_are_swapped_during_a_read(lab, call, swap, is_elsewhere):
    mount = cold_mount(lab)
    other = cold_mount(lab, tags=(3, 3)).root / "1" if is_elsewhere else mount.root / "2"
    run(AIOSFS_RUN, PROGRAMS / "swapped_reader", call, swap, mount.root / "1", other)
    assert mount.counters()["lane_reads"] > 20


def test_fortified_forms_still_stop_an_overflow():
    assert run(*CLIENT, "overflow", check=False).returncode == -signal.SIGABRT


def test_signals_jumps_and_cancellation_leak_no_lane(lab):
    mount = cold_mount(lab)
    with client(mount, AIOSFS_RUN, PROGRAMS / "interrupted_reader", "1") as child:
        before = mount.counters()["lane_reads"]
        child.communicate(b"\n", timeout=60)
    assert child.returncode == 0
    assert before > 100
    assert mount.counters()["lane_reads"] - before > 200


def open_lanes(mount):
    return Path(f"/proc/{mount.pid}/maps").read_text().count("aiosfs-lane")


def resume_once_the_lane_has_closed(mount, child):
    assert mount.counters()["lane_joins"] == 1
    wait_until(lambda: open_lanes(mount) == 0, "the lane to close")
    child.communicate(b"\n", timeout=60)
    assert child.returncode == 0
    assert mount.counters()["lane_joins"] > 1


def test_an_idle_lane_costs_nothing(lab, transport):
    """On a loaded machine this worker does not spin, so no read is sure to take the lane."""
    mount = cold_mount(lab, f"transport={transport}")
    with client(mount, *CLIENT, "pause", "0") as child:
        before = cpu_ticks(mount.pid) + cpu_ticks(child.pid)
        time.sleep(0.5)
        assert cpu_ticks(mount.pid) + cpu_ticks(child.pid) - before <= 3
        resume_once_the_lane_has_closed(mount, child)


def test_reads_come_back_on_a_new_lane(lab, transport):
    mount = cold_mount(lab, f"lane=busy,transport={transport}")
    with client(mount, *CLIENT, "pause", "30") as child:
        resume_once_the_lane_has_closed(mount, child)


def test_an_ordinary_read_wakes_the_lanes_worker(lab, transport):
    mount = cold_mount(lab, f"workers=2,transport={transport}")
    for cpu in sorted(os.sched_getaffinity(0))[:2]:
        run(*CLIENT, "waking", cpu, cwd=mount.root)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_client_that_stops_blocks_nobody(lab, number):
    mount = cold_mount(lab)
    with client(mount, *CLIENT, "for_ever") as child:
        child.send_signal(number)
        run(*CLIENT, "writers", cwd=mount.root)
    mount.unmount()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_daemon_that_ends_gives_its_clients_an_error(lab, number):
    mount = cold_mount(lab)
    with client(mount, *CLIENT, "for_ever") as child:
        os.kill(mount.pid, number)
        assert child.wait(30) == 0
    assert mount.wait() == (0 if number == signal.SIGTERM else -number)


def test_a_daemon_that_pauses_only_delays_its_clients(lab):
    mount = cold_mount(lab)
    with client(mount, *CLIENT, "for_ever") as child:
        os.kill(mount.pid, signal.SIGSTOP)
        time.sleep(0.5)
        os.kill(mount.pid, signal.SIGCONT)
        before = mount.counters()["lane_reads"]
        wait_until(lambda: mount.counters()["lane_reads"] > before + 100, "reads on a new lane")
        assert child.poll() is None


@pytest.mark.parametrize("options", ["lane=busy", "lane=off"])
def test_fio_sqlite_and_git(lab, options):
    mount = lab.mount(lab.image(), options)
    run(AIOSFS_RUN, SCRIPTS / "lane_programs.sh", "write", mount.root)
    mount.remount()
    run(AIOSFS_RUN, SCRIPTS / "lane_programs.sh", "read", mount.root)
    taken = mount.counters()["lane_reads"]
    assert taken > 100 if options == "lane=busy" else taken == 0
    lab.verify(mount)


@pytest.mark.parametrize("options", ["lane=busy", "lane=busy,writeback_cache"])
def test_a_reader_beside_fsx(lab, options):
    mount = lab.mount(lab.image(), options)
    run(*CLIENT, "beside_fsx", FSX, SCRIPTS / "lane_fsx.toml", 3, cwd=mount.root)
    lab.verify(mount)


def test_over_passthrough(lab, guest):
    image = lab.image()
    script = f"""
        mount_volume /dev/ng0n1
        {SCRIPTS}/lane_programs.sh write $mnt
        unmount_volume
        mount_volume /dev/ng0n1 -o lane=busy
        "$BUILD/aiosfs-run" {SCRIPTS}/lane_programs.sh read $mnt
        "$BUILD/aiosctl" stats $mnt --json >programs.json
        env -C $mnt "$BUILD/aiosfs-run" python3 -BS {SCRIPTS}/lane_client.py beside_fsx \\
            {FSX} {SCRIPTS}/lane_fsx.toml 1
        unmount_volume
    """
    guest.run(image, script, parallel=True)
    stats = guest.json("programs.json")
    assert stats["backend"] == "nvme"
    assert stats["counters"]["lane_reads"] > 100
    image.assert_clean()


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
