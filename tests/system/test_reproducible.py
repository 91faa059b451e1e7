"""With SOURCE_DATE_EPOCH, the same operations leave the same bytes."""

import errno
import mmap
import os
import random
import subprocess
import time
from contextlib import ExitStack

import pytest

from harness import calls, tree
from harness.calls import assert_holds, fails_with, noise, opened, outcome
from harness.host import AIOSCTL, KIB, MIB, run
from harness.replay import replay_with_kernel
from test_differential import data_step, namespace_step

EPOCH = 1_700_000_000
FORMATS = {
    "ext4": "",
    "1k": "-b 1024 -O inline_data,fast_commit",
    "ext3": "-t ext3 -b 2048",
    "ext2": "-t ext2",
    "features": "-O quota,project,ea_inode,bigalloc,mmp -C 8192",
}
# Each stands for another host: its medium, and its options.
OTHER_HOSTS = [
    ("image", "workers=4,cache_size=8M,commit=1,max_write=8192,strictatime,discard"),
    ("device", "workers=1,writeback_cache,commit_mode=overlap"),
]


@pytest.fixture(autouse=True)
def epoch(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(EPOCH))


def assert_same_bytes(first, second):
    if first.digest() != second.digest():
        report = run("cmp", "-l", first, second, check=False).stdout.splitlines()
        places = sorted({(int(line.split()[0]) - 1) // KIB for line in report})
        pytest.fail(f"{len(report)} bytes differ, in these KiB: {places[:40]}")


def leave_alone(_mount):
    pass


def disturber(seed):
    """Commits, rests, writeback and FORGETs, at moments of its own."""
    dice = random.Random(seed)

    def disturb(mount):
        choice = dice.randrange(120)
        if choice == 0:
            run(AIOSCTL, "sync", mount.root)
        elif choice == 1:
            run("mount", "-i", "-o", "remount", mount.root)
        elif choice == 2:
            time.sleep(0.03)
        elif choice < 6:
            calls.syncfs(mount.root)

    return disturb


def assert_reproducible(lab, blank, work):
    results = []
    for number, (medium, options) in enumerate([("image", ""), *OTHER_HOSTS]):
        image = blank.copy(f"built{number}")
        mount = lab.mount_on(medium, image, options)
        work(mount, disturber(number) if number else leave_alone)
        mount.unmount()
        results.append(image)
        assert_same_bytes(results[0], image)
    results[0].assert_clean()
    assert results[0].digest() != blank.digest()


def random_work(mount, disturb):
    dice = random.Random(1)
    with opened(mount.root / "file") as fd, opened(mount.root / "unlinked") as unlinked:
        (mount.root / "unlinked").unlink()
        for step in range(900):
            outcome(namespace_step(dice)[1], mount.root)
            outcome(data_step(dice)[1], fd if step % 4 else unlinked)
            if step % 50 == 0:
                outcome(os.setxattr, fd, f"user.{step % 3}", noise(6000))
            disturb(mount)


@pytest.mark.parametrize("kind", FORMATS)
def test_random_work(lab, kind):
    blank = lab.image(48 * MIB, mke2fs=FORMATS[kind].split(), garbage=True)
    assert_reproducible(lab, blank, random_work)


def test_without_the_variable_the_same_work_differs(lab, monkeypatch):
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    with pytest.raises(pytest.fail.Exception, match="bytes differ"):
        assert_reproducible(lab, lab.image(), lambda mount, _: (mount.root / "file").touch())


@pytest.mark.parametrize("kind", ["ext4", "features"])
def test_a_volume_that_runs_out_again_and_again(lab, kind):
    """Some files stay open a while after their unlink, as a late FORGET would have it."""

    def work(mount, disturb):
        for turn in range(12):
            for number in range(20):
                with (mount.root / f"{turn}-{number}").open("wb", buffering=0) as file:
                    file.write(noise(number * 20_000 + 5, turn))
                disturb(mount)
            with opened(mount.root / f"{turn}-19", os.O_RDONLY) as fd:
                late = [] if disturb is leave_alone else [fd]
                holder = subprocess.Popen(["sleep", "0.1" if late else "0"], pass_fds=late)
            for number in range(1, 20):
                (mount.root / f"{turn}-{number}").unlink()
            holders.append(holder)
        with fails_with(errno.ENOSPC):
            (mount.root / "too large").write_bytes(noise(20 * MIB))

    holders = []
    assert_reproducible(lab, lab.image(16 * MIB, mke2fs=["-N", 64, *FORMATS[kind].split()]), work)
    assert [holder.wait() for holder in holders] == [0] * 36


@pytest.mark.parametrize("block", [1024, 4096])
def test_stores_to_mappings_whenever_they_are_written_back(lab, block):
    def work(mount, disturb):
        dice = random.Random(2)
        with ExitStack() as stack:
            mappings = []
            for name in ("sparse", "preallocated"):
                fd = stack.enter_context(opened(mount.root / name))
                os.ftruncate(fd, 4 * MIB + 100)
                if name == "preallocated":
                    os.posix_fallocate(fd, 0, 4 * MIB)
                mappings.append(stack.enter_context(mmap.mmap(fd, 0)))
            for step in range(400):
                dice.choice(mappings)[dice.randrange(4 * MIB + 100)] = 1 + step % 255
                (mount.root / str(step % 9)).write_bytes(noise(step * 10))
                disturb(mount)
        assert (mount.root / "sparse").stat().st_blocks * 512 < 2 * MIB

    assert_reproducible(lab, lab.image(block=block, garbage=True), work)


def test_an_external_journal_too(lab):
    image, journal, _ = lab.image_with_journal()
    copies = [(image.copy(f"volume{n}"), journal.copy(f"log{n}")) for n in range(2)]
    for (volume, log), disturb in zip(copies, (leave_alone, disturber(1)), strict=True):
        mount = lab.mount(volume, f"journal_path={log}")
        random_work(mount, disturb)
        mount.unmount()
    for first, second in zip(*copies, strict=True):
        assert_same_bytes(first, second)


def test_two_debian_root_images_from_one_tar_file(lab):
    """Of the machine's own essential packages. The second is made on one CPU, beside a crowd."""
    listing = run("dpkg-query", "-W", "-f", "${Essential} ${binary:Package}\\n").stdout
    packages = [line.split()[1] for line in listing.splitlines() if line.startswith("yes")]
    paths = run("dpkg-query", "-L", *packages).stdout.split("\n")
    members = sorted(os.path.realpath(path) for path in paths if os.path.exists(path))
    archive = lab.new_path("root.tar")
    kept = [
        path for path in dict.fromkeys(members) if not path.startswith(("/proc", "/sys", "/dev"))
    ]
    run("tar", "-cf", archive, "--no-recursion", "--warning=none", "-T-", input="\n".join(kept))
    blank = lab.image(512 * MIB)
    quiet, busy = blank.copy("quiet"), blank.copy("busy")

    def unpack(image, **how):
        mount = lab.mount(image, "kernel", **how)
        run("tar", "-xf", archive, "-C", mount.root)
        run("rm", "-r", mount.root / "usr/share/locale", mount.root / "usr/share/doc")
        run("tar", "-xf", archive, "-C", mount.root, "usr/bin")
        mount.unmount()

    unpack(quiet)
    crowd = f"while :; do head -c 2M /dev/urandom >{lab.folder}/crowd; cat {busy} >/dev/null; done"
    with subprocess.Popen(["bash", "-c", crowd]) as other:
        try:
            unpack(busy, wrapper=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
        finally:
            other.kill()
    assert_same_bytes(quiet, busy)
    quiet.assert_clean()
    with lab.kernel(quiet, "ro") as root:
        run("cmp", "/usr/bin/bash", root / "usr/bin/bash")


def test_times_are_the_epoch_unless_they_are_set(lab):
    mount = lab.mount(lab.image())
    for name in ("new", "dated"):
        (mount.root / name).write_bytes(b"data")
    os.utime(mount.root / "dated", (5, 2 * EPOCH))
    assert_holds(mount.root / "dated", b"data")
    assert mount.stats()["reproducible"]
    mount.unmount()
    with lab.kernel(mount.image, "ro") as root:
        new, dated = (root / "new").stat(), (root / "dated").stat()
    assert {new.st_atime_ns, new.st_mtime_ns, new.st_ctime_ns, dated.st_ctime_ns} == {EPOCH * 10**9}
    assert (dated.st_atime, dated.st_mtime) == (5, 2 * EPOCH)


def test_nothing_of_a_deleted_file_remains_after_a_plain_umount(lab, medium):
    mount = lab.mount_on(medium, lab.image())
    secret = noise(64)
    with opened(mount.root / "file") as fd:
        os.write(fd, secret * 1000)
        os.fsync(fd)
        (mount.root / "file").unlink()
        time.sleep(1)
    run("umount", mount.root)
    assert secret not in mount.image.path.read_bytes()


def test_a_kill_loses_nothing_after_the_log_was_erased(lab):
    mount = lab.mount(lab.image())
    random_work(mount, leave_alone)
    run(AIOSCTL, "sync", mount.root)
    (mount.root / "last").write_bytes(noise(100_000))
    expected = tree.snapshot(mount.root)
    mount.crash()
    replay_with_kernel(lab, mount.image)
    tree.assert_same(expected, lab.kernel_snapshot(mount.image), "after the replay")


@pytest.mark.parametrize("value", ["-1", "1.5", "yesterday", "99999999999", " 1"])
def test_a_bad_epoch_is_refused(lab, monkeypatch, value):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", value)
    assert "SOURCE_DATE_EPOCH" in lab.refusal(lab.image(), status=1)


def test_an_empty_one_counts_as_unset(lab, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "")
    assert not lab.mount(lab.image()).stats()["reproducible"]
