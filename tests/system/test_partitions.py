"""Several partitions of one image at once."""

import json

import pytest

from harness import samples, tree
from harness.calls import assert_holds, noise
from harness.host import AIOSCTL, MIB, run
from harness.image import Image

STARTS = {1: MIB, 2: 33 * MIB}


@pytest.fixture
def board(lab):
    image = Image(lab.new_path("board"))
    run("truncate", "-s", 66 * MIB, image)
    run("sfdisk", "-q", image, input="label: dos\n2048,65536\n67584,65536\n")
    for start in STARTS.values():
        run("mke2fs", "-qF", "-t", "ext4", "-E", f"offset={start},nodiscard", image, "32M")
    return image


def cut_out(lab, board, number):
    part = Image(lab.new_path("part"))
    part.path.write_bytes(board.read(STARTS[number], 32 * MIB))
    return part


@pytest.mark.parametrize("by", ["partition", "offset"])
def test_both_are_written(lab, board, by):
    mounts = {n: lab.mount(board, f"{by}={n if by == 'partition' else STARTS[n]}") for n in STARTS}
    for turn in range(2):
        for mount in mounts.values():
            samples.populate(mount.root / str(turn))
            run(AIOSCTL, "sync", mount.root)
    for number, mount in mounts.items():
        expected = tree.snapshot(mount.root)
        mount.unmount()
        assert mount.log() == ""
        part = cut_out(lab, board, number)
        part.assert_clean()
        tree.assert_same(expected, lab.kernel_snapshot(part), "against the kernel")


def test_a_partition_is_written_by_one_mount_only(lab, board):
    reader = lab.mount(board, "ro,partition=2")
    lab.mount(board, "partition=1")
    for options in ("partition=1", f"ro,offset={MIB}", "partition=2"):
        assert "in use" in lab.refusal(board, "-o", options)
    assert "in use" in lab.refusal(lab.loop(board, "--offset", MIB))
    run("losetup", "--detach", lab.loops.pop())
    reader.make_writable()
    reader.unmount()
    for number in STARTS:
        found = run(AIOSCTL, "probe", board, "-o", f"partition={number}", "--json").stdout
        assert json.loads(found)["in_use"] == (number == 1)


def test_a_kill_loses_nothing_and_leaves_the_other_alone(lab, board):
    boot, root = (lab.mount(board, f"commit=600,partition={number}") for number in STARTS)
    (root.root / "file").write_bytes(noise(MIB, 2))
    (boot.root / "file").write_bytes(noise(MIB, 1))
    boot.crash()
    boot.start()
    assert_holds(boot.root / "file", noise(MIB, 1))
    (root.root / "more").write_bytes(b"more")
    with lab.kernel(cut_out(lab, board, 2)) as copy:
        assert_holds(copy / "file", noise(MIB, 2))
        assert_holds(copy / "more", b"more")
    root.unmount()
