"""aiosctl stats and umount."""

import os
import re
import subprocess

import pytest

from harness.calls import assert_holds, noise, opened
from harness.host import AIOSCTL, MIB, mounts, process_state, run, wait_until

COUNTERS = """
    fuse_requests fuse_ring_requests device_reads device_writes device_flushes device_fua_writes
    device_read_bytes device_written_bytes device_errors preload_files preload_extents map_hits
    map_misses pool_hits pool_misses pool_refills cache_hits cache_misses cache_evictions
    lazy_inserts lazy_abandoned commits commits_overlapped commit_joins log_blocks checkpoints
    commits_one_write log_data_blocks fuse_pruned_inodes
    replayed_transactions orphans_cleaned
"""


def test_stats_describe_the_mount(lab):
    mount = lab.mount(lab.image(), "workers=2,backend=uring,poll=off,commit_mode=serial")
    stats = mount.stats()
    expected = {
        "source": str(mount.source),
        "pid": mount.pid,
        "backend": "uring",
        "transport": "dev",
        "poll": "off",
        "commit_mode": "serial",
        "workers": 2,
        "read_only": False,
    }
    assert {key: stats[key] for key in expected} == expected
    assert set(COUNTERS.split()) <= stats["counters"].keys()
    text = run(AIOSCTL, "stats", mount.root).stdout
    for word in ("uring", "dev", "serial", "read", "fsync", "p99"):
        assert word in text
    mount.unmount()


def test_stats_count_and_time_the_work(lab):
    mount = lab.mount(lab.image())
    with opened(mount.root / "file") as fd:
        for number in range(20):
            os.write(fd, noise(MIB // 4, number))
            os.fsync(fd)
    written = mount.stats()
    assert written["latency"]["fsync"]["count"] == 20
    assert written["counters"]["commits"] >= 20
    assert written["counters"]["device_written_bytes"] >= 5 * MIB
    mount.remount()
    (mount.root / "file").read_bytes()
    read = mount.stats()
    assert read["latency"]["read"]["count"] >= 5
    assert 5 * MIB <= read["counters"]["device_read_bytes"] < 16 * MIB
    for stats, kind in ((written, "fsync"), (read, "read")):
        latency, until_submit = stats["latency"][kind], stats["latency"][f"{kind}_submit"]
        assert 0 < until_submit["count"] <= latency["count"]
        assert 0 < until_submit["p50_us"] <= latency["p999_us"]
        assert 0 < latency["p50_us"] <= latency["p90_us"] <= latency["p99_us"] <= latency["p999_us"]
    mount.unmount()


@pytest.mark.parametrize("name", ['a "quoted" \\ name', "one\ntwo\x1b[2J"])
def test_json_escapes_the_source(lab, name):
    mount = lab.mount(lab.image().copy(name))
    assert mount.stats()["source"] == str(mount.source)
    mount.unmount()


@pytest.mark.parametrize("kind", ["image", "device"])
def test_umount_returns_with_the_volume_clean_and_free(lab, transport, kind):
    image = lab.image(128 * MIB)
    source = lab.loop(image) if kind == "device" else image
    for number in range(3):
        data = noise(24 * MIB, number)
        mount = lab.mount(source, f"transport={transport},commit=600")
        (mount.root / "file").write_bytes(data)
        run(AIOSCTL, "umount", mount.root)
        assert not image.needs_recovery()
        with lab.kernel(source, "ro") as root:
            assert_holds(root / "file", data)
        assert mount.wait() == 0
    image.assert_clean()


def test_umount_leaves_a_busy_mount_working(lab):
    mount = lab.mount(lab.image())
    with opened(mount.root / "file") as fd:
        result = run(AIOSCTL, "umount", mount.root, check=False)
        assert result.returncode != 0
        assert "busy" in result.stderr
        os.write(fd, b"still mounted")
    lab.verify(mount)


@pytest.mark.parametrize("command", ["stats", "umount"])
def test_a_daemon_that_dies_before_it_answers_is_called_dead(lab, command):
    mount = lab.mount(lab.image(), "transport=dev")
    mount.pause()
    with subprocess.Popen([AIOSCTL, command, mount.root], stderr=subprocess.PIPE, text=True) as ctl:
        try:
            wait_until(lambda: process_state(ctl.pid) == "S", "its request")
        finally:
            mount.kill()
        assert "died" in ctl.communicate(timeout=30)[1]
    assert ctl.returncode > 0
    assert (mount.root in mounts()) == (command == "stats")


@pytest.mark.parametrize("command", ["stats", "umount"])
def test_other_things_than_aiosfs_mounts_are_refused(lab, command):
    with lab.kernel(lab.image()) as foreign:
        for path in (foreign, lab.new_folder(), lab.folder / "absent"):
            result = run(AIOSCTL, command, path, check=False)
            assert result.returncode > 0
            assert len(result.stderr.splitlines()) == 1
            assert path.name in result.stderr
        assert foreign in mounts()


@pytest.mark.parametrize("arguments", [[], ["bogus"], ["stats"], ["umount"]])
def test_bad_usage(lab, arguments):
    result = run(AIOSCTL, *arguments, check=False)
    assert result.returncode > 0
    assert result.stderr != ""


def test_the_live_view_has_rates_and_ends_with_the_mount(lab):
    mount = lab.mount(lab.image())
    command = [AIOSCTL, "stats", "--watch", mount.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        line = next(line for line in watch.stdout if "fuse_requests" in line)
        assert re.fullmatch(r" +fuse_requests +\d+ +\d+/s\n", line)
        # Unlike a plain one, this cannot find the mount busy with the view.
        mount.detach()
        assert watch.wait(30) == 0
    assert mount.wait() == 0


def test_umount_takes_the_source_and_ends_each_of_its_mounts(lab, medium):
    mount = lab.mount_on(medium, lab.image())
    other = lab.mount(lab.image())
    bound, link = lab.new_folder("bound"), lab.new_path("link")
    run("mount", "--bind", mount.root, bound)
    link.symlink_to(mount.source)
    (bound / "file").write_bytes(b"kept")
    assert run(AIOSCTL, "umount", link.name, cwd=lab.folder).stderr == ""
    assert mount.has_exited()
    assert not {mount.root, bound} & mounts().keys()
    assert other.is_mounted()
    mount.image.assert_clean()
    assert "nor the source" in run(AIOSCTL, "umount", link, check=False).stderr


def test_umount_of_a_source_spares_a_mount_that_hides_it(lab):
    below, above = lab.mount(lab.image()), lab.mount(lab.image())
    run("mount", "--move", above.root, below.root)
    result = run(AIOSCTL, "umount", below.source, check=False)
    assert (result.returncode, "hides" in result.stderr) == (1, True)
    assert mounts()[below.root]["source"] == str(above.source)
    run(AIOSCTL, "umount", above.source)


def test_umount_of_a_source_clears_away_its_dead_mount(lab):
    mount = lab.mount(lab.image())
    mount.kill()
    assert "had died" in run(AIOSCTL, "umount", mount.source, check=False).stderr
    assert not mount.is_mounted()
