"""How many requests everyday work takes, and how many commands. Neither depends on the host."""

import os
from contextlib import contextmanager

import pytest

from harness import lane
from harness.calls import noise, opened
from harness.host import KIB, MIB, run, wait_until

FOLDERS, FILES = 10, 200
IS_BEFORE_7_2 = tuple(map(int, os.uname().release.split(".")[:2])) < (7, 2)


@pytest.fixture
def tree(lab):
    tree = lab.new_folder("tree")
    for number in range(FILES):
        (tree / str(number % FOLDERS)).mkdir(exist_ok=True)
        (tree / str(number % FOLDERS) / f"file{number}").write_bytes(noise(300, number))
    return tree


def mount_with(lab, tree=None, options=""):
    """One worker answers in order, so a count comes after every earlier RELEASE."""
    image = lab.image(mke2fs=["-d", tree] if tree else [])
    return lab.mount_on("device", image, f"workers=1,commit=600,{options}")


@contextmanager
def counting(mount):
    """Yields a dictionary, which then says how much each counter has grown."""
    grown = {}
    with opened(mount.root, os.O_RDONLY) as fd:
        before = lane.counters(fd)
        yield grown
        grown |= {name: count - before[name] for name, count in lane.counters(fd).items()}
    grown["fuse_requests"] -= 1


def requests_for(mount, *command, earlier_runs=0):
    for _ in range(earlier_runs):
        run(*command, check=False)
    with counting(mount) as grown:
        assert run(*command, check=False).stderr == ""
    return grown["fuse_requests"]


def test_a_warm_find_asks_only_for_the_volumes_type(lab, tree):
    mount = mount_with(lab, tree)
    assert requests_for(mount, "find", mount.root, "-size", "+1M", earlier_runs=2) <= 1


@pytest.mark.parametrize(("options", "each"), [("", 2), ("ro", 0), ("ro,opens=always", 2)])
def test_a_warm_grep(lab, tree, options, each):
    mount = mount_with(lab, tree, options)
    requests = requests_for(mount, "grep", "-r", "needle", mount.root, earlier_runs=2)
    assert each * FILES <= requests <= each * FILES + 1


def test_a_cold_find_looks_nothing_up_and_fetches_in_batches(lab):
    image = lab.image(mke2fs=["-N", "4096"])
    with lab.kernel(image) as tree:
        for number in range(3000):
            (tree / f"a-file-with-a-long-name-{number}").touch()
    mount = lab.mount_on("device", image, "workers=1,noatime")
    with counting(mount) as grown:
        run("find", mount.root, "-size", "+1M")
    # Before Linux 6.16 a reply has room for 23 names.
    assert grown["fuse_requests"] < 3000 / 20
    # The inodes take 188 blocks, which are neighbours. The names take about 40, in no order.
    assert grown["device_reads"] < 70


def test_subfolders_are_fetched_with_their_parents_listing(lab, tree):
    mount = mount_with(lab, tree, "noatime")
    before = mount.counters()["device_reads"]
    os.listdir(mount.root)
    wait_until(lambda: mount.counters()["device_reads"] > before + FOLDERS, "the subfolders")
    with counting(mount) as grown:
        run("find", mount.root)
    assert grown["device_reads"] <= 2


def test_untar(lab, tree):
    archive = lab.new_path("tar")
    run("tar", "-cf", archive, "-C", tree, ".")
    mount = mount_with(lab)
    # LOOKUP, CREATE, WRITE, three SETATTRs, chown's GETXATTR and RELEASE.
    each = 8 + 2 * IS_BEFORE_7_2
    assert requests_for(mount, "tar", "-xf", archive, "-C", mount.root) <= each * (
        FILES + FOLDERS + 2
    )


def test_creates(lab):
    mount = mount_with(lab)
    with counting(mount) as grown:
        for number in range(FILES):
            os.close(os.open(mount.root / str(number), os.O_WRONLY | os.O_CREAT))
    assert grown["fuse_requests"] <= (3 + IS_BEFORE_7_2) * FILES + 3


def test_a_copy_moves_no_data_through_the_kernel(lab):
    mount = mount_with(lab)
    (mount.root / "file").write_bytes(noise(16 * MIB))
    assert requests_for(mount, "cp", mount.root / "file", mount.root / "copy") < 16


@pytest.mark.parametrize(("options", "kib"), [("", 1024), ("max_readahead=65536", 64)])
def test_a_stream_is_read_in_large_requests(lab, medium, options, kib):
    mount = lab.mount_on(medium, lab.image(), options)
    (mount.root / "file").write_bytes(noise(16 * MIB))
    mount.remount()
    requests = requests_for(
        mount, "dd", f"if={mount.root}/file", "bs=16k", "of=/dev/null", "status=none"
    )
    assert 16 * KIB // kib <= requests <= 16 * KIB // kib + 16


def overwritten_file(lab, *losetup):
    mount = lab.mount(lab.loop(lab.image(), *losetup), "workers=1,commit=600")
    (mount.root / "log").write_bytes(noise(MIB))
    mount.remount()
    return mount


@pytest.mark.parametrize(("sector", "written"), [(512, 1024), (4096, 4096)])
def test_an_overwrite_sends_only_its_sectors(lab, sector, written):
    mount = overwritten_file(lab, f"--sector-size={sector}")
    expected = bytearray(noise(MIB))
    with opened(mount.root / "log") as fd:
        os.write(fd, expected[:1])
        os.fdatasync(fd)
        with counting(mount) as grown:
            for offset in range(4 * KIB + 1000, 204 * KIB, 4 * KIB):
                os.pwrite(fd, noise(100), offset)
                os.fdatasync(fd)
                expected[offset : offset + 100] = noise(100)
        assert (grown["device_written_bytes"], grown["device_flushes"]) == (50 * written, 0)
    mount.remount()
    assert (mount.root / "log").read_bytes() == expected


@pytest.mark.parametrize("size", [512, 4096])
def test_direct_writes_that_are_each_synced_need_no_flush(lab, size):
    mount = overwritten_file(lab)
    with opened(mount.root / "log", os.O_RDWR | os.O_DIRECT) as fd:
        os.write(fd, noise(size))
        os.fdatasync(fd)
        with counting(mount) as synced:
            for _ in range(50):
                os.write(fd, noise(size))
                os.fdatasync(fd)
        with counting(mount) as unsynced:
            for _ in range(50):
                os.write(fd, noise(size))
            os.fdatasync(fd)
    assert (synced["device_fua_writes"], synced["device_flushes"]) == (50, 0)
    assert (unsynced["device_fua_writes"], unsynced["device_flushes"]) == (1, 1)
