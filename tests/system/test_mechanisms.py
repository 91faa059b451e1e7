"""Each of the paper's mechanisms is on by default, and its switch turns it off.

The order of events within each mechanism is the unit tests' subject.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import samples
from harness.calls import assert_holds, noise, opened

ISLANDS = 2000


@pytest.mark.parametrize(
    ("switch", "counters"),
    [
        ("preload", ["preload_files", "preload_extents"]),
        ("pool", ["pool_hits", "pool_refills"]),
        ("lazy_insert", ["lazy_inserts"]),
    ],
)
@pytest.mark.parametrize("setting", ["default", "on", "off"])
def test_a_cold_read(lab, switch, counters, setting):
    image = lab.image()
    with lab.kernel(image) as root:
        samples.write_islands(root / "file", 4096, range(ISLANDS))
    mount = lab.mount(image, "" if setting == "default" else f"{switch}={setting}")
    assert_holds(mount.root / "file", samples.islands(4096, ISLANDS))
    seen = mount.counters()
    for counter in counters:
        assert (seen[counter] > 0) == (setting != "off"), counter
    mount.unmount()


def test_open_preloads_the_whole_map(lab):
    image = lab.image()
    with lab.kernel(image) as root:
        samples.write_islands(root / "file", 4096, range(ISLANDS))
    mount = lab.mount(image)
    with opened(mount.root / "file", os.O_RDONLY) as fd:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        before = mount.counters()
        for number in range(0, ISLANDS, 100):
            assert os.pread(fd, 4096, 2 * number * 4096) == noise(4096, number)
        after = mount.counters()
    assert after["preload_extents"] >= ISLANDS
    assert after["map_hits"] - before["map_hits"] >= ISLANDS // 100
    assert after["map_misses"] == before["map_misses"]
    mount.unmount()


@pytest.mark.parametrize("mode", ["auto", "overlap", "serial"])
def test_commit_mode(lab, mode):
    mount = lab.mount(lab.image(), f"commit_mode={mode}")
    with opened(mount.root / "file") as fd:
        for number in range(30):
            os.write(fd, noise(4096, number))
            os.fsync(fd)
    seen = mount.counters()
    assert seen["commits"] >= 30
    assert seen["log_blocks"] >= 30
    assert seen["device_flushes"] + seen["device_fua_writes"] >= 30
    assert (seen["commits_overlapped"] > 0) == (mode == "overlap")
    assert seen["commits_one_write"] == (seen["commits"] if mode == "auto" else 0)
    assert seen["log_data_blocks"] == (30 if mode == "auto" else 0)
    lab.verify(mount)


def test_concurrent_fsyncs_share_commits(lab, transport):
    def append(number):
        with opened(mount.root / str(number)) as fd:
            for _ in range(50):
                os.write(fd, noise(4096, number))
                os.fsync(fd)

    mount = lab.mount(lab.image(), f"transport={transport}")
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(append, range(12)))
    seen = mount.counters()
    assert seen["commit_joins"] > 0
    assert seen["commits"] < 12 * 50
    lab.verify(mount)


def test_a_full_log_is_checkpointed(lab):
    mount = lab.mount(lab.image(block=1024, mke2fs=["-J", "size=1"]))
    for number in range(400):
        with opened(mount.root / str(number)) as fd:
            os.fsync(fd)
    seen = mount.counters()
    assert seen["log_blocks"] > 1024
    assert seen["checkpoints"] > 0
    lab.verify(mount)
