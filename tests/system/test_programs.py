"""Real programs work on aiosfs, and volumes pass between it and the kernel in both directions."""

import pytest

from harness import samples
from harness.host import GIB, MIB, WORKLOAD, run

SIZES = pytest.mark.parametrize(
    ("size", "block_size"), [(300 * MIB, 1024), (2 * GIB, 4096)], ids=["300M", "2G"]
)


def run_programs(folder):
    folder.mkdir()
    run(WORKLOAD, folder, "/usr/include/linux", 8, timeout=140)


@SIZES
def test_the_kernel_sees_what_programs_wrote(lab, size, block_size, transport):
    mount = lab.mount(lab.image(size, block=block_size), f"transport={transport}")
    run_programs(mount.root / "programs")
    samples.populate(mount.root / "samples")
    stats = mount.stats()
    assert stats["transport"] == transport
    assert (stats["counters"]["fuse_ring_requests"] > 1000) == (transport == "uring")
    lab.verify(mount)


@SIZES
def test_programs_carry_on_with_what_the_kernel_wrote(lab, size, block_size, transport):
    image = lab.image(size, block=block_size)
    with lab.kernel(image) as root:
        run_programs(root / "programs")
        samples.populate(root / "samples")
    lab.assert_reads_like_kernel(image, f"ro,transport={transport}")

    mount = lab.mount(image, f"transport={transport}")
    programs = mount.root / "programs"
    run("git", "-C", programs / "clone", "fsck", "--full")
    assert run(programs / "answer").stdout == "42\n"
    query = "DELETE FROM t WHERE n > 1000; PRAGMA integrity_check; SELECT count(*) FROM t"
    assert run("sqlite3", programs / "data.db", query).stdout.split() == ["ok", "500"]
    run("rm", "-r", programs / "copy", mount.root / "samples")
    lab.verify(mount)
