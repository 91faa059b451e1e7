"""Journals with room for Linux's fast commits, and the replay of those."""

import errno
import itertools
import json
import os
import signal
import struct
import subprocess
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from harness import tree
from harness.calls import (
    KEEP_SIZE,
    PUNCH_HOLE,
    assert_holds,
    fails_with,
    fallocate,
    fsync_path,
    link_descriptor,
    noise,
    opened,
)
from harness.fast_work import FastWork
from harness.host import AIOSCTL, AIOSFS, MIB, run

TAG_INODE, TAG_TAIL = 6, 8
LINK_MAX = 65_000
ROOMY_JOURNAL = ["-J", "size=8,fast_commit_size=2048"]
SMALL_GROUPS = ["-g", 4096, "-N", 256]


def has_fast_commits(image):
    return "fast commits" in json.loads(run(AIOSCTL, "probe", image, "--json").stdout)["state"]


def with_fast_commits(lab, features="fast_commit"):
    image = lab.image(features=features)
    with lab.kernel(image, "commit=600") as root:
        (root / "file").write_bytes(b"first")
        run("sync", "-f", root)
        with opened(root / "file", os.O_WRONLY | os.O_APPEND) as fd:
            os.write(fd, noise(9000))
            os.fsync(fd)
        dirty = image.copy("dirty")
    assert has_fast_commits(dirty)
    return dirty


@pytest.mark.parametrize("kind", ["image", "device"])
def test_fast_commits_are_replayed(lab, kind):
    image = with_fast_commits(lab)
    source = lab.loop(image) if kind == "device" else image
    before = image.digest()
    for options in ("ro", "rw"):
        assert image.digest() == before
        mount = lab.mount(source, options)
        assert_holds(mount.root / "file", b"first" + noise(9000))
        mount.unmount()
        assert mount.log() == ""
    image.assert_clean()


def without_directory_times(snapshot):
    """Fast commits hold neither those nor a directory's size."""
    return {
        name: {key: value for key, value in facts.items() if key not in ("size", "mtime", "ctime")}
        if facts["mode"].startswith("d")
        else facts
        for name, facts in snapshot.items()
    }


def assert_recovers(lab, dirty, expected, *, writable=True, at_least=1):
    expected = without_directory_times(expected)
    assert has_fast_commits(dirty)
    before = dirty.digest()
    for options in ("ro", "rw") if writable else ("ro",):
        assert dirty.digest() == before
        mount = lab.mount(dirty, options)
        assert mount.counters()["replayed_fast_commits"] >= at_least
        tree.assert_same(expected, tree.snapshot(mount.root), options)
        mount.unmount()
        assert mount.log() == ""
    if writable:
        dirty.assert_clean()
        tree.assert_same(expected, lab.kernel_snapshot(dirty), "the kernel, afterwards")


class Format(NamedTuple):
    features: str = ""
    block: int = 4096
    options: str = "data=ordered"
    least_fast_commits: int = 30  # with some features Linux often falls back to a transaction


FORMATS = {
    "default": Format(),
    "1k": Format(block=1024),
    "writeback": Format(options="data=writeback"),
    "no checksums": Format(",^metadata_csum,uninit_bg,^64bit"),
    "inline": Format(",inline_data,orphan_file", least_fast_commits=1),
    "indirect": Format(",^extent,^64bit", least_fast_commits=1),
    "ea_inode": Format(",ea_inode"),
    "bigalloc": Format(",bigalloc"),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("AIOSFS_FAST_COMMIT_SEEDS", 3))))
@pytest.mark.parametrize("name", FORMATS)
def test_all_that_linux_synced_is_there(lab, name, seed):
    """With small groups and used inode tables, so that the work spills into uninitialised ones."""
    form = FORMATS[name]
    mke2fs = SMALL_GROUPS + ROOMY_JOURNAL
    features = "fast_commit" + form.features
    image = lab.image(96 * MIB, block=form.block, features=features, mke2fs=mke2fs, garbage=True)
    with lab.kernel(image, f"commit=600,{form.options}") as root:
        work = FastWork(
            root, seed, has_extents=name != "indirect", has_inline_data=name == "inline"
        )
        work.run(30)
        run("sync", "-f", root)
        work.run(150)
        work.finish()
        dirty = image.copy("dirty")
    expected = lab.kernel_snapshot(image)
    assert_recovers(lab, dirty, expected, at_least=form.least_fast_commits)


def crashed_after(lab, prepare, work, mke2fs=()):
    """`prepare` goes into a whole transaction, and `work` into fast commits."""
    image = lab.image(features="fast_commit,orphan_file", mke2fs=[*ROOMY_JOURNAL, *mke2fs])
    with lab.kernel(image, "commit=600") as root, ExitStack() as held:
        (root / "file").write_bytes(b"first")
        prepared = prepare(root, held)
        run("sync", "-f", root)
        work(root, prepared)
        with opened(root / "file", os.O_WRONLY | os.O_APPEND) as fd:
            os.write(fd, noise(9000))
            os.fsync(fd)
        dirty = image.copy("dirty")
    return dirty, lab.kernel_snapshot(image)


def create_many(root, _):
    for number in range(120):
        (root / f"{number:0100}").write_bytes(noise(9000, number))
        fsync_path(root / f"{number:0100}")


def with_many_creates(lab):
    """They outgrow their directory's block, and their group's inodes."""
    return crashed_after(lab, lambda *_: None, create_many, SMALL_GROUPS)


def test_new_files_leave_the_replayed_ones_alone(lab):
    dirty, expected = with_many_creates(lab)
    mount = lab.mount(dirty)
    assert mount.counters()["replayed_fast_commits"] >= 120
    for number in range(100):
        (mount.root / f"new{number}").write_bytes(noise(9000, -number))
    lab.verify(mount)
    found = lab.kernel_snapshot(dirty)
    del expected["."]
    tree.assert_same(expected, {name: found.get(name, {}) for name in expected}, "the old files")


def open_nameless(root, held):
    fd = held.enter_context(opened(root, os.O_TMPFILE | os.O_RDWR))
    os.write(fd, noise(50_000))
    os.fsync(fd)
    return fd


def test_an_orphan_that_got_a_name_is_kept_and_one_without_is_not(lab):
    dirty, expected = crashed_after(
        lab,
        lambda root, held: [open_nameless(root, held) for _ in range(2)],
        lambda root, fds: link_descriptor(fds[0], root / "named"),
    )
    assert "./named" in expected
    assert_recovers(lab, dirty, expected)


def test_a_new_file_with_the_number_of_an_orphan(lab):
    def prepare(root, held):
        orphan = held.enter_context(ExitStack())
        return orphan, os.fstat(open_nameless(root, orphan)).st_ino

    def work(root, prepared):
        orphan, ino = prepared
        orphan.close()
        (root / "new").write_bytes(noise(9000, 1))
        fsync_path(root / "new")
        assert (root / "new").stat().st_ino == ino

    assert_recovers(lab, *crashed_after(lab, prepare, work))


def test_a_temporary_file_that_is_made_and_named_at_once(lab):
    def work(root, _):
        with opened(root, os.O_TMPFILE | os.O_RDWR) as fd:
            os.write(fd, noise(50_000))
            link_descriptor(fd, root / "named")
            os.fsync(fd)

    assert_recovers(lab, *crashed_after(lab, lambda *_: None, work))


def mount_until_write(lab, image, number, *strace_options):
    """Kill the mount before that write, and return its reads and writes."""
    calls = lab.new_folder() / "calls"
    strace = ["strace", "-f", "-o", calls, "-e", "trace=preadv,pwritev2", *strace_options]
    strace += ["-e", f"inject=pwritev2:signal=KILL:when={number}"]
    options = ["-f", "-o", "backend=sync,workers=1"]
    result = run(*strace, AIOSFS, image, lab.new_folder(), *options, check=False, timeout=30)
    assert result.returncode == -signal.SIGKILL, result.stderr
    return calls.read_text().splitlines()


def assert_has_contents(lab, image, expected, number):
    with lab.kernel(image) as root:
        found = tree.snapshot(root)
    for name, facts in expected.items():
        assert found[name].get("content") == facts.get("content"), (number, name)


def test_a_kill_at_any_write_of_the_replay_leaves_all_for_the_next(lab):
    dirty, expected = with_many_creates(lab)
    expected = without_directory_times(expected)
    kills_after_commit = 0
    for number in itertools.count(1):
        cut = dirty.copy("cut")
        mount_until_write(lab, cut, number)
        assert_has_contents(lab, cut.copy("for-the-kernel"), expected, number)
        # Until then e2fsck would replay them itself, which it gets wrong.
        if not has_fast_commits(cut):
            kills_after_commit += 1
            checked = cut.copy("for-e2fsck")
            assert run("e2fsck", "-fp", checked, check=False).returncode <= 1
            assert_has_contents(lab, checked, expected, number)
        mount = lab.mount(cut)
        tree.assert_same(expected, tree.snapshot(mount.root), f"killed at write {number}")
        mount.unmount()
        cut.assert_clean()
        if kills_after_commit == 3:
            break
    assert number > 6


def test_an_unreadable_block_that_the_replay_only_overwrites(lab):
    dirty, expected = with_many_creates(lab)
    for last_write in itertools.count(1):
        cut = dirty.copy("cut")
        calls = mount_until_write(lab, cut, last_write)
        if not has_fast_commits(cut):
            break
    lab.mount(cut).unmount()
    new_directory_block = cut.extents("/")[-1].pblk
    reads = [call for call in calls if "preadv(" in call]
    (index,) = (at for at, read in enumerate(reads) if f" {new_directory_block * 4096})" in read)
    inject = f"inject=preadv:error=EIO:when={index + 1}"
    calls = mount_until_write(lab, dirty, last_write, "-e", inject)
    assert any("INJECTED" in call for call in calls)
    assert not has_fast_commits(dirty)
    assert_has_contents(lab, dirty, expected, last_write)


def fast_commit_offset(image, index):
    """Of that block among those that Linux leaves for them."""
    header = image.header()
    lblk = int(header["Total journal blocks"]) - int(header["Fast commit length"]) + 1 + index
    return int(image.debugfs(f"bmap <8> {lblk}").split()[-1]) * 4096


def crc32c(data):
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


def record_size(image, size):
    """Of the file in the first fast commit."""
    offset = fast_commit_offset(image, 0)
    block, at = bytearray(image.read(offset, 4096)), 0
    while (header := struct.unpack_from("<HH", block, at))[0] != TAG_TAIL:
        if header[0] == TAG_INODE:
            struct.pack_into("<I", block, at + 12, size)
        at += 4 + header[1]
    struct.pack_into("<I", block, at + 8, crc32c(block[: at + 8]))
    image.write(offset, block)


def test_blocks_of_an_unfinished_write_are_dropped(lab):
    """Linux records them with the old size, if another fsync comes during an O_DIRECT append."""
    dirty, _ = crashed_after(lab, lambda *_: None, lambda *_: None)
    record_size(dirty, 4096)
    mount = lab.mount(dirty)
    assert mount.counters()["replayed_fast_commits"] == 1
    os.truncate(mount.root / "file", 9005)
    assert_holds(mount.root / "file", (b"first" + noise(9000))[:4096].ljust(9005, b"\0"))
    lab.verify(mount)


def after_a_truncation_to_the_same_size(lab, take, size, is_in_transaction):
    """Linux records nothing of it, so `file` seems to keep the blocks that `taker` then gets."""
    image = lab.image(features="fast_commit", block=4096, mke2fs=ROOMY_JOURNAL)
    with lab.kernel(image, "commit=600,data=writeback") as root, opened(root / "file") as fd:
        run("sync", "-f", root)
        fallocate(fd, KEEP_SIZE, 0, 30 * MIB)
        os.write(fd, noise(9000))
        os.posix_fallocate(fd, 0, MIB)
        os.fsync(fd)
        if is_in_transaction:
            run("sync", "-f", root)
        os.ftruncate(fd, MIB)
        with opened(root / "taker") as taker:
            take(taker)
            os.fsync(taker)
        if size > MIB:
            os.pwrite(fd, b"\0", size - 1)
        os.fsync(fd)
        dirty = image.copy("dirty")
    assert has_fast_commits(dirty)
    return dirty, image


def blocks_of(image, name):
    return {
        (extent.lblk + at, extent.pblk + at)
        for extent in image.extents(name)
        for at in range(extent.length)
    }


TAKERS = {
    "write": lambda fd: os.write(fd, noise(30 * MIB, 1)),
    "fallocate": lambda fd: fallocate(fd, 0, 0, 30 * MIB),
    "keep size": lambda fd: fallocate(fd, KEEP_SIZE, 0, 30 * MIB),
}


@pytest.mark.parametrize("is_in_transaction", [False, True])
@pytest.mark.parametrize("size", [MIB, 31 * MIB])
@pytest.mark.parametrize("taker", TAKERS)
def test_spare_blocks_that_another_file_has_taken(lab, taker, size, is_in_transaction):
    dirty, image = after_a_truncation_to_the_same_size(lab, TAKERS[taker], size, is_in_transaction)
    mount = lab.mount(dirty)
    assert_holds(mount.root / "file", noise(9000).ljust(size, b"\0"))
    with lab.kernel(image, "ro") as root:
        assert_holds(mount.root / "taker", (root / "taker").read_bytes())
    lab.verify(mount)
    for name in ("file", "taker"):
        lost = blocks_of(image, name) - blocks_of(dirty, name)
        assert len(lost) == 0, name


def test_a_huge_file_that_grows_over_its_spare_blocks_needs_little_log(lab):
    """They lie in more groups than the log has blocks."""
    mke2fs = ["-J", "size=4", "-g", 256, "-N", 12_000, "-E", "lazy_itable_init=1"]
    image = lab.image(1400 * MIB, features="fast_commit,^resize_inode", block=4096, mke2fs=mke2fs)
    size = 1200 * MIB
    with lab.kernel(image, "commit=600") as root, opened(root / "file") as fd:
        fallocate(fd, KEEP_SIZE, 0, size)
        run("sync", "-f", root)
        os.pwrite(fd, b"z", size - 1)
        os.fsync(fd)
        dirty = image.copy("dirty")
    assert has_fast_commits(dirty)
    mount = lab.mount(dirty)
    with opened(mount.root / "file", os.O_RDONLY) as fd:
        assert os.pread(fd, 9, size - 2) == b"\0z"
    mount.unmount()
    dirty.assert_clean()


def preallocate_all_free_space(root):
    with opened(root / "filler") as fd, fails_with(errno.ENOSPC):
        fallocate(fd, 0, 0, 1024 * MIB)


def with_scattered_spare_blocks(lab, image, files, extents):
    """The disk is full, and the fast commit changes nothing but the modes."""
    with lab.kernel(image, "commit=600") as root:
        block = os.statvfs(root).f_bsize
        paths = [root / str(number) for number in range(files)]
        for path in paths:
            with opened(path) as fd:
                for number in range(extents):
                    fallocate(fd, KEEP_SIZE, 2 * number * block, block)
        preallocate_all_free_space(root)
        run("sync", "-f", root)
        for path in paths:
            path.chmod(0o600)
        fsync_path(paths[0])
        return image.copy("dirty")


@pytest.mark.parametrize(("block", "files", "extents"), [(4096, 400, 6), (1024, 1, 30_000)])
def test_spare_blocks_that_stay_cost_no_space(lab, block, files, extents):
    image = lab.image(features="fast_commit", block=block, mke2fs=ROOMY_JOURNAL)
    dirty = with_scattered_spare_blocks(lab, image, files, extents)
    assert_recovers(lab, dirty, lab.kernel_snapshot(image))
    assert dirty.header()["Free blocks"] == image.header()["Free blocks"]


def test_trees_that_shrink_and_grow_again_cost_no_space(lab):
    """Linux adds before it punches, and keeps each leaf. The replay meets the holes first."""
    image = lab.image(features="fast_commit", block=4096, mke2fs=ROOMY_JOURNAL)
    with lab.kernel(image, "commit=600") as root:
        paths = [root / str(number) for number in range(400)]
        for path in paths:
            with opened(path) as fd:
                for lblk in (0, 2, 4, 6, 8):
                    os.pwrite(fd, noise(4096), lblk * 4096)
        (root / "room").write_bytes(noise(1220 * 4096))
        run("sync", "-f", root)
        preallocate_all_free_space(root)
        (root / "room").unlink()
        run("sync", "-f", root)
        paths[0].chmod(0o600)
        run("sync", "-f", root)
        for number, path in enumerate(paths, 1):
            with opened(path) as fd:
                for lblk in (10, 12, 14):
                    fallocate(fd, 0, lblk * 4096, 4096)
                fallocate(fd, PUNCH_HOLE, 0, 5 * 4096)
                if number % 20 == 0:
                    os.fsync(fd)
        dirty = image.copy("dirty")
    assert_recovers(lab, dirty, lab.kernel_snapshot(image), at_least=20)
    assert dirty.header()["Free blocks"] == image.header()["Free blocks"]


def test_fast_commits_whose_outcome_is_already_in_place(lab):
    image = lab.image(features="fast_commit", block=4096)
    with lab.kernel(image) as root:
        for number in range(40):
            (root / str(number)).touch()
    with lab.kernel(image, "commit=600") as root:
        # Its inode is in another block, so the log leaves the second one's alone.
        (root / "0").chmod(0o600)
        run("sync", "-f", root)
        with opened(root / "39") as fd:
            os.fchmod(fd, 0o751)
            os.fsync(fd)
        dirty = image.copy("dirty")
    offset = image.inode_offset("39")
    dirty.write(offset, image.read(offset, 256))
    assert has_fast_commits(dirty)
    mount = lab.mount(dirty)
    assert (mount.root / "39").stat().st_mode & 0o777 == 0o751
    lab.verify(mount)


@pytest.mark.parametrize(
    "work",
    [
        lambda root: (root / "to/new").touch(),
        lambda root: (root / "from/old").rename(root / "to/new"),
    ],
    ids=["create", "rename"],
)
def test_a_replay_that_linux_has_begun_is_left_to_it(lab, work):
    """Linux replays in place. Here it has got as far as the new name."""
    image = lab.image(features="fast_commit", block=4096)
    with lab.kernel(image) as root:
        (root / "from").mkdir()
        (root / "to").mkdir()
        (root / "from/old").write_bytes(noise(9000, 1))
    with lab.kernel(image, "commit=600") as root:
        (root / "file").touch()
        run("sync", "-f", root)
        work(root)
        fsync_path(root / "to/new")
        dirty = image.copy("dirty")
    offset = image.extents("to")[0].pblk * 4096
    dirty.write(offset, image.read(offset, 4096))
    result = run(AIOSFS, dirty, lab.new_folder(), check=False)
    assert result.returncode == 32
    assert "partly replayed" in result.stderr
    assert has_fast_commits(dirty)


def test_renaming_a_file_that_has_all_the_links_it_may(lab):
    image = lab.image(features="fast_commit", block=4096)
    with lab.kernel(image, "commit=600") as root:
        (root / "old").touch()
        for number in range(1, LINK_MAX):
            os.link(root / "old", root / str(number))
        run("sync", "-f", root)
        (root / "old").rename(root / "new")
        fsync_path(root / "new")
        dirty = image.copy("dirty")
    assert has_fast_commits(dirty)
    mount = lab.mount(dirty)
    assert (mount.root / "new").stat().st_nlink == LINK_MAX
    assert not (mount.root / "old").exists()
    mount.unmount()
    dirty.assert_clean()


def test_a_damaged_superblock_gets_no_good_checksum(lab):
    image = lab.image(features="fast_commit,orphan_file", block=4096)
    with lab.kernel(image, "commit=600") as root:
        (root / "early").write_bytes(b"early")
        # The log then holds no copy of the superblock.
        run("fsfreeze", "--freeze", root)
        run("fsfreeze", "--unfreeze", root)
        (root / "file").touch()
        run("sync", "-f", root)
        (root / "new").touch()
        fsync_path(root / "new")
        dirty = image.copy("dirty")
    assert has_fast_commits(dirty)
    reserved_count_offset = 1024 + 9
    dirty.flip(reserved_count_offset)
    result = run(AIOSFS, dirty, lab.new_folder(), check=False)
    assert result.returncode == 32
    assert "has a damaged superblock" in result.stderr
    dirty.flip(reserved_count_offset)
    assert_recovers(lab, dirty, lab.kernel_snapshot(image))


def test_a_torn_last_one_is_left_out(lab):
    dirty, _ = crashed_after(
        lab, lambda *_: None, lambda root, _: (root / "new").touch() or fsync_path(root / "new")
    )
    dirty.flip(fast_commit_offset(dirty, 1) + 10)
    mount = lab.mount(dirty)
    assert_holds(mount.root / "file", b"first")
    assert_holds(mount.root / "new", b"")
    lab.verify(mount)


@pytest.mark.parametrize("options", ["ro", "rw"])
def test_a_replay_that_fails_leaves_them_whole(lab, options):
    """The block of lost+found is in no whole transaction, so the damage stays."""

    def work(root, _):
        create_many(root, None)
        create_many(root / "lost+found", None)

    dirty, expected = crashed_after(lab, lambda *_: None, work)
    offset = dirty.extents("lost+found")[0].pblk * 4096 + 500
    dirty.flip(offset)
    result = run(AIOSFS, dirty, lab.new_folder(), "-o", options, check=False)
    assert result.returncode == 32
    assert "checksum" in result.stderr
    assert "once with Linux" in result.stderr
    dirty.flip(offset)
    assert_recovers(lab, dirty, expected)


def test_a_journal_with_room_for_fast_commits_but_none(lab):
    image = lab.image(features="fast_commit")
    with lab.kernel(image) as root:
        (root / "file").write_bytes(b"data")
        run("sync", "-f", root)
        dirty = image.copy("dirty")
    mount = lab.mount(dirty)
    assert mount.counters()["replayed_transactions"] > 0
    assert_holds(mount.root / "file", b"data")
    lab.verify(mount)


def test_e2fsck_replays_our_log_beside_old_fast_commits(lab):
    """It would drop the whole log if the journal still announced them."""
    image = with_fast_commits(lab)
    mount = lab.mount(image, "commit=600")
    (mount.root / "ours").write_bytes(noise(5000))
    fsync_path(mount.root / "ours")
    mount.crash()
    assert run("e2fsck", "-fp", image, check=False).returncode <= 1
    with lab.kernel(image) as root:
        assert_holds(root / "file", b"first" + noise(9000))
        assert_holds(root / "ours", noise(5000))


def test_the_log_stays_out_of_the_room_for_fast_commits(lab):
    """Linux takes the last 16 of these 1040 blocks, and aborts if our log ends among them."""
    image = lab.image(features="fast_commit", block=4096, mke2fs=["-J", "size=4"])
    mount = lab.mount(image, "commit=600")
    with opened(mount.root / "file", os.O_WRONLY | os.O_CREAT) as fd:
        while (logged := mount.counters()["log_blocks"]) < 1026:
            for _ in range(1 if logged > 800 else 20):
                os.write(fd, b"x")
                os.fsync(fd)
        size = os.fstat(fd).st_size
    mount.crash()
    with lab.kernel(image) as root:
        assert_holds(root / "file", b"x" * size)
        for number in range(10):
            (root / str(number)).mkdir()
            run("sync", "-f", root)
    image.assert_clean()


def test_transactions_fit_beside_a_large_room_for_fast_commits(lab):
    journal = ["-J", "size=4,fast_commit_size=32768"]
    image = lab.image(256 * MIB, features="fast_commit", block=4096, mke2fs=journal)
    mount = lab.mount(image, "data=journal")
    (mount.root / "file").write_bytes(noise(24 * MIB))
    lab.verify(mount)


@pytest.mark.parametrize("options", ["ro", "rw"])
def test_fast_commits_behind_a_log_that_has_wrapped(lab, options):
    """Left to itself, e2fsck 1.47.0 drops all that follows the wrap."""
    image = lab.image(features="fast_commit", block=4096, mke2fs=["-J", "size=4"])
    with lab.kernel(image, "commit=600") as root:
        (root / "file").touch()
        for count in range(1, 1000):
            (root / str(count)).mkdir()
            run("sync", "-f", root)
            if count > 50 and log_has_wrapped(image):
                break
        with opened(root / "file", os.O_WRONLY) as fd:
            os.write(fd, noise(9000))
            os.fsync(fd)
        dirty = image.copy("dirty")
    assert log_has_wrapped(dirty)
    assert has_fast_commits(dirty)
    mount = lab.mount(dirty, options)
    assert (mount.root / str(count)).is_dir()
    assert_holds(mount.root / "file", noise(9000))
    mount.unmount()
    if options == "rw":
        dirty.assert_clean()


def log_has_wrapped(image):
    """Its second half holds the tail, and a newer transaction begins in the first few blocks."""
    log = subprocess.run(
        ["debugfs", "-nR", "cat <8>", image], capture_output=True, check=True
    ).stdout
    sequence, start = struct.unpack_from(">II", log, 24)
    headers = [struct.unpack_from(">III", log, 4096 * block) for block in range(1, 30)]
    return start > 512 and any(magic == 0xC03B3998 and tid > sequence for magic, _, tid in headers)
