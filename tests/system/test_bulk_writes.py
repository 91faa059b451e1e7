"""Large writes beside small fsyncs, which /dev/fuse hands over through a pipe where it can."""

import mmap
import os
from pathlib import Path

import pytest

from harness.calls import assert_holds, noise, opened
from harness.host import KIB, MIB, WITHOUT_SPLICE

ROUNDS = 12
# Anyone may have a pipe for such writes.
HALF_WRITES = f"workers=2,max_write={512 * KIB}"
# The middle one is fetched like a large write, but stays with the listener.
LENGTHS = [2 * MIB, 32 * KIB, 516 * KIB]


def write_between_small_fsyncs(lab, mount, flags=0, start=0):
    """Check that all arrives, and return how many writes came through a pipe."""
    data = noise(ROUNDS * sum(LENGTHS))
    with (
        opened(mount.root / "small") as small,
        opened(mount.root / "bulk", os.O_WRONLY | os.O_CREAT | flags) as bulk,
        mmap.mmap(-1, len(data)) as aligned,
    ):
        aligned.write(data)
        done = 0
        for length in LENGTHS * ROUNDS:
            os.write(small, b"x")
            os.fsync(small)
            with memoryview(aligned)[done : done + length] as piece:
                assert os.pwrite(bulk, piece, start + done) == length
            done += length
    counters = mount.counters()
    assert counters["fuse_passed_on_writes"] > 0
    mount.remount()
    assert_holds(mount.root / "bulk", bytes(start) + data)
    assert_holds(mount.root / "small", b"x" * len(LENGTHS) * ROUNDS)
    lab.verify(mount)
    return counters["fuse_piped_writes"]


@pytest.mark.parametrize(
    ("flags", "start"),
    [(0, 0), (0, 1), (os.O_DIRECT, 0)],
    ids=["aligned", "unaligned", "direct"],
)
def test_bulk_writes_come_through_a_pipe(lab, flags, start):
    mount = lab.mount(lab.image(128 * MIB), HALF_WRITES)
    assert write_between_small_fsyncs(lab, mount, flags, start) > 0


def test_writes_too_large_for_a_pipe_are_read(lab):
    unprivileged = ["setpriv", "--bounding-set=-sys_resource", "--inh-caps=-sys_resource"]
    mount = lab.mount(lab.image(128 * MIB), "workers=2", wrapper=unprivileged)
    limit_is_raised = int(Path("/proc/sys/fs/pipe-max-size").read_text()) > MIB
    assert (write_between_small_fsyncs(lab, mount) > 0) == limit_is_raised


def test_writes_are_read_where_splice_is_forbidden(lab):
    mount = lab.mount(lab.image(128 * MIB), HALF_WRITES, wrapper=[WITHOUT_SPLICE])
    assert write_between_small_fsyncs(lab, mount) == 0


@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_root_pipes_writes_of_the_full_size(lab, guest, kernel):
    """In the guest, since the root of a container may lack the privilege."""
    image = lab.image()
    payload = noise(8 * MIB)
    (guest.folder / "payload").write_bytes(payload)
    script = """
        mount_volume /dev/ng0n1 -o workers=2
        dd if=/dev/zero of=$mnt/small bs=1 oflag=sync status=none &
        syncer=$!
        for _ in {1..30}; do
            dd if=payload of=$mnt/bulk bs=8M conv=notrunc status=none
            stats=$($BUILD/aiosctl stats $mnt --json)
            [[ $stats =~ fuse_piped_writes\\":\\ *0 ]] || break
        done
        kill $syncer
        wait $syncer || true
        unmount_volume
    """
    guest.run(image, script, kernel=kernel)
    assert guest.json("stats.json")["counters"]["fuse_piped_writes"] > 0
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "bulk", payload)
