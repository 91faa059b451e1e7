"""Faults that people met in other drivers. The rest are marked "Scenario" where they belong."""

import errno
import os
import random
import subprocess
import sys
import time

import pytest

from harness import calls, samples
from harness.calls import assert_holds, fails_with, noise, permissions
from harness.host import GIB, run
from harness.replay import REPLAYERS

# AIOSFS_FULL_SIZE=1 runs them at the size at which they were reported.
SCALE = 1 if os.environ.get("AIOSFS_FULL_SIZE") else 10
EXT3 = ["-t", "ext3"]


def test_a_read_only_loop_device_takes_what_was_unmounted(lab):
    """Scenario 2."""
    mount = lab.mount(lab.image(10 * GIB))
    samples.populate(mount.root)
    mount.unmount()
    mount.source.assert_clean()
    with lab.kernel(lab.loop(mount.source, "--read-only"), "ro") as root:
        assert_holds(root / "size-4097", noise(4097, 4097))


CHURN = """
import os, shutil, sys
while True:
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    for number in range(5000):
        os.makedirs(f"{sys.argv[1]}/{number % 50}", exist_ok=True)
        with open(f"{sys.argv[1]}/{number % 50}/{number}", "w") as file:
            file.write("x" * (number % 3000))
"""


def test_kills_while_the_smallest_journal_wraps(lab):
    """Scenario 6."""
    image = lab.image(block=1024, mke2fs=["-J", "size=1"])
    dice = random.Random(6)
    for turn in range(max(20 // SCALE, len(REPLAYERS))):
        mount = lab.mount(image)
        command = [sys.executable, "-c", CHURN, mount.root / "tree"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as churn:
            try:
                while mount.counters()["checkpoints"] < 3:
                    assert churn.poll() is None
                time.sleep(dice.random() * 3 / SCALE)
                mount.kill()
            finally:
                churn.kill()
        mount.detach()
        REPLAYERS[turn % len(REPLAYERS)](lab, image)


def test_many_files_on_a_large_volume_with_a_small_cache(lab):
    """Scenario 12."""
    mount = lab.mount(lab.image(128 * GIB, mke2fs=["-J", "size=16"]), "cache_size=64M")
    for number in range(20_000 // SCALE):
        (mount.root / str(number % 100)).mkdir(exist_ok=True)
        (mount.root / f"{number % 100}/{number}").write_bytes(noise(number % 9000, number))
    lab.verify(mount)


@pytest.mark.parametrize("kind", ["ext3", "ext4"])
def test_small_things_that_went_wrong(lab, kind):
    """Scenarios 16 to 19."""
    mount = lab.mount(lab.image(mke2fs=["-t", kind]))
    root = mount.root
    for mask in (0, 0o027):
        with calls.umask(mask):
            (root / f"mask{mask}").mkdir()
        assert permissions(root / f"mask{mask}") == 0o777 & ~mask

    run("sh", "-c", "echo a long line of text >line; printf x >line", cwd=root)
    assert_holds(root / "line", b"x")

    (root / "other").write_bytes(b"other")
    with fails_with(errno.EEXIST):
        calls.rename(root / "line", root / "other", calls.NOREPLACE)
    calls.rename(root / "line", root / "other", calls.EXCHANGE)
    assert_holds(root / "line", b"other")
    calls.rename(root / "line", root / "moved", calls.WHITEOUT)
    assert (root / "line").is_char_device()

    samples.create_all(root / "plain", ["abc"])
    samples.create_all(root / "indexed", ["abc", *samples.long_names(100)])
    mount.remount()
    for folder in (root / "plain", root / "indexed"):
        for name, code in (
            ("ab", errno.ENOENT),
            ("abcd", errno.ENOENT),
            ("x", errno.ENOENT),
            ("abc/x", errno.ENOTDIR),
        ):
            with fails_with(code):
                (folder / name).stat()
    lab.verify(mount)


def test_a_name_in_a_large_ext3_folder_costs_a_few_blocks(lab):
    """Scenario 22."""
    mount = lab.mount(lab.image(4 * GIB // SCALE, mke2fs=EXT3))
    (mount.root / "large").mkdir()
    for number in range(50_000 // SCALE):
        folder = "large" if number % 5 < 2 else str(number % 200)
        (mount.root / folder).mkdir(exist_ok=True)
        (mount.root / folder / f"{number:040}").write_bytes(b"small")
    mount.remount()
    (mount.root / "large").stat()
    before = mount.counters()["device_reads"]
    (mount.root / "large/new").touch()
    assert mount.counters()["device_reads"] - before <= 10
    assert sum(path.stat().st_size == 5 for path in mount.root.glob("*/*")) == 50_000 // SCALE
    run("rm", "-r", *(path for path in mount.root.iterdir() if path.name != "lost+found"))
    lab.verify(mount)


def test_a_long_stream_has_few_extents(lab):
    """Scenario 23."""
    mount = lab.mount(lab.image(4 * GIB))
    run(
        "dd",
        "if=/dev/zero",
        f"of={mount.root}/file",
        "bs=1M",
        f"count={2048 // SCALE}",
        "conv=fsync",
    )
    mount.unmount()
    mount.source.assert_clean()
    # An extent holds 128 MiB at most, and a group's backups or tables break one.
    assert len(mount.source.extents("file")) <= 2 + 2 * 16 // SCALE
