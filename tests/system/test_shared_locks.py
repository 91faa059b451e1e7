"""Which locks the workers have in common, as counted by programs/lock_census.c.

With `-s -n0` it prints each lock that an operation takes in most of its requests.
"""

import os
from typing import NamedTuple

import pytest

from harness import daemon
from harness.calls import noise
from harness.host import BUILD, MIB, run

READ, WRITE, FSYNC = 15, 16, 20
THREADS = 16
# A shard of a table has well under this share of the requests, and a common lock has all.
COMMON_SHARE = 0.5


class Tally(NamedTuple):
    opcode: int
    mode: str
    times: int
    workers: int
    caller: tuple[str, str]


def read_census(path):
    lines = (line.split(maxsplit=5) for line in path.read_text().splitlines())
    return [
        Tally(int(opcode), mode, int(times), int(workers).bit_count(), (program, address))
        for opcode, mode, times, workers, address, program in lines
    ]


@pytest.fixture
def common_locks(lab, transport, monkeypatch):
    """Runs fio on a cold mount, and returns the modes of the locks that its workers shared."""
    image = lab.image(512 * MIB)
    with lab.kernel(image) as root:
        (root / "one").write_bytes(noise(MIB) * 32)
        for thread in range(THREADS):
            (root / f"job.{thread}.0").write_bytes(noise(2 * MIB))
    census = lab.new_path("census")
    monkeypatch.setenv("AIOSFS_LOCK_CENSUS", str(census))
    monkeypatch.setattr(daemon, "AIOSFS", BUILD / "tests/system/programs/aiosfs_lock_census")

    def count(opcode, *job):
        mount = lab.mount_on("device", image, f"transport={transport},workers={THREADS}")
        shape = ("--thread", f"--numjobs={THREADS}", "--size=2M", "--bs=4k")
        # The ring transport has a worker for each CPU.
        cpus = ",".join(map(str, os.sched_getaffinity(0)))
        spread = (f"--cpus_allowed={cpus}", "--cpus_allowed_policy=split")
        run("fio", "--name=job", f"--directory={mount.root}", *shape, *spread, *job)
        mount.unmount()
        tallies = [each for each in read_census(census) if each.opcode == opcode]
        (requests,) = (each for each in tallies if each.mode == "request")
        assert requests.workers > 1
        busy = [t for t in tallies if t != requests and t.times > COMMON_SHARE * requests.times]
        for each in busy:
            place = run("addr2line", "-pfise", *each.caller).stdout.splitlines()[-1]
            print(f"{each.times / requests.times:.2f} {each.mode}, {each.workers} workers: {place}")
        return {each.mode for each in busy if each.workers > 1}

    return count


WORK = {
    "cold read": (READ, "--rw=randread"),
    "cached read": (READ, "--rw=randread", "--loops=3"),
    "direct read": (READ, "--rw=randread", "--direct=1"),
    "direct overwrite": (WRITE, "--rw=randwrite", "--direct=1", "--ioengine=libaio", "--iodepth=8"),
    "overwrite": (WRITE, "--rw=randwrite"),
    "append": (WRITE, "--rw=write", "--file_append=1", "--fallocate=none"),
}


@pytest.mark.parametrize("work", WORK)
def test_work_on_different_files_has_no_lock_in_common(common_locks, work):
    assert common_locks(*WORK[work]) == set()


# The kernel itself takes a file's buffered writes one at a time.
@pytest.mark.parametrize("work", ["cold read", "cached read", "direct read", "direct overwrite"])
def test_work_on_one_file_only_shares_that_files_locks(common_locks, work):
    assert common_locks(*WORK[work], "--filename=one", "--offset_increment=2M") == {"shared"}


def test_the_census_sees_the_journals_mutex(common_locks):
    assert "exclusive" in common_locks(FSYNC, "--rw=randwrite", "--fsync=1", "--number_ios=100")
