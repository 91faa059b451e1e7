"""File data in the log: after a crash, all three replayers arrive at what fsync promised."""

import os

import pytest

from harness import tree
from harness.calls import (
    PUNCH_HOLE,
    assert_holds,
    fallocate,
    fsync_path,
    noise,
    opened,
    opened_across_crash,
)
from harness.host import KIB, MIB, run
from harness.replay import REPLAYERS, replay_with_aiosfs

BLOCK = 4 * KIB
JOURNAL_MAGIC = bytes.fromhex("c03b3998")


def write_synced(path, data, offset=0, flags=0):
    with opened(path, os.O_RDWR | os.O_CREAT | flags) as fd:
        assert os.pwrite(fd, data, offset) == len(data)
        os.fsync(fd)


def assert_every_replay_has(lab, image, files):
    assert image.needs_recovery()
    for replay in REPLAYERS:
        copy = image.copy(replay.__name__)
        replay(lab, copy)
        with lab.kernel(copy, "ro") as root:
            assert {path.name for path in root.iterdir()} == {"lost+found", *files}
            for name, data in files.items():
                assert_holds(root / name, data)


@pytest.fixture(params=["", ",directio"], ids=["standing", "one-write"])
def logged(lab, request):
    """A mount on which `file` has three blocks whose only copies are in the log."""
    image = lab.image(16 * MIB, mke2fs=["-J", "size=4", "-m0"], garbage=True)
    mount = lab.mount(image, f"commit=600{request.param}")
    write_synced(mount.root / "file", noise(3 * BLOCK))
    seen = mount.counters()
    assert (seen["log_data_blocks"], seen["checkpoints"]) == (3, 0)
    return mount


def commits_as_on_a_drive(mount):
    """Otherwise all new data is logged, and a commit with revokes empties the log."""
    return "directio" in mount.options


@pytest.mark.parametrize("flags", [0, os.O_DIRECT], ids=["buffered", "direct"])
def test_it_is_overwritten_in_bulk(lab, logged, flags):
    new = noise(MIB, 1)
    write_synced(logged.root / "file", new, flags=flags)
    if commits_as_on_a_drive(logged):
        assert logged.counters()["log_data_blocks"] == 6
    logged.crash()
    assert_every_replay_has(lab, logged.source, {"file": new})


def test_it_is_truncated_and_grows_again(lab, logged):
    os.truncate(logged.root / "file", 5000)
    os.truncate(logged.root / "file", 3 * BLOCK)
    fsync_path(logged.root / "file")
    logged.crash()
    expected = noise(3 * BLOCK)[:5000].ljust(3 * BLOCK, b"\0")
    assert_every_replay_has(lab, logged.source, {"file": expected})


def test_it_is_freed_and_reused(lab, logged):
    with opened(logged.root / "file") as fd:
        fallocate(fd, PUNCH_HOLE, 0, 3 * BLOCK)
        os.fsync(fd)
    # Only filling the volume makes sure that the freed blocks are taken.
    data, length = noise(16 * MIB, 1), 0
    with opened_across_crash(logged.root / "filler") as fd:
        with pytest.raises(OSError, match="No space"):  # noqa: PT012 - it takes many writes
            while True:
                length += os.write(fd, data[length : length + MIB])
        os.fsync(fd)
        if commits_as_on_a_drive(logged):
            assert logged.counters()["checkpoints"] == 0
        logged.crash()
    assert_every_replay_has(lab, logged.source, {"file": bytes(3 * BLOCK), "filler": data[:length]})


def test_it_begins_with_the_journals_magic(lab, logged):
    new = b"".join(JOURNAL_MAGIC + noise(BLOCK - 4, seed) for seed in range(3))
    write_synced(logged.root / "file", new)
    logged.crash()
    assert_every_replay_has(lab, logged.source, {"file": new})


def test_a_read_only_mount_shows_it(lab, logged):
    logged.crash()
    assert_holds(lab.mount(logged.source, "ro").root / "file", noise(3 * BLOCK))


def spoil_logged_copy(image, block):
    """Change one byte of the only block that holds these bytes."""
    contents = image.path.read_bytes()
    assert contents.count(block) == 1
    image.flip(contents.index(block) + 100)


def test_a_torn_last_commit_is_dropped_whole(lab, logged):
    write_synced(logged.root / "torn", noise(BLOCK, 1))
    logged.crash()
    spoil_logged_copy(logged.source, noise(BLOCK, 1))
    assert_every_replay_has(lab, logged.source, {"file": noise(3 * BLOCK)})


def test_damage_before_the_last_commit_is_not_taken_for_a_tear(lab, logged):
    for seed in (1, 2):
        write_synced(logged.root / f"later{seed}", noise(BLOCK, seed))
    logged.crash()
    spoil_logged_copy(logged.source, noise(BLOCK, 1))
    before = logged.source.digest()
    assert "log is damaged" in lab.refusal(logged.source)
    assert logged.source.digest() == before


def test_a_former_volumes_log_is_not_replayed(lab, logged):
    image = logged.source
    logged.crash()
    lazily = ("-E", "nodiscard,lazy_journal_init=1")
    run("mke2fs", "-qF", "-t", "ext4", "-b", BLOCK, "-J", "size=4", "-m0", *lazily, image)
    assert noise(BLOCK) in image.path.read_bytes()
    mount = lab.mount(lab.loop(image), "commit=600")
    assert mount.counters()["commits"] == 0
    mount.crash()
    assert_every_replay_has(lab, image, {})


@pytest.mark.parametrize("options", ["", "data=journal", "commit_mode=overlap"])
@pytest.mark.parametrize("is_dirty", [False, True], ids=["clean", "dirty"])
def test_the_kernel_and_aiosfs_take_turns(lab, options, is_dirty):
    image = lab.image(32 * MIB, mke2fs=["-J", "size=4"])
    expected = bytearray()

    def take_turn(root):
        for seed in range(len(expected), len(expected) + 20):
            offset = max(len(expected) - 1000, 0)
            expected[offset:] = noise(3000, seed)
            write_synced(root / "file", expected[offset:], offset)
        assert_holds(root / "file", expected)

    for turn in range(3):
        mount = lab.mount(image, options)
        take_turn(mount.root)
        mount.crash() if is_dirty else mount.unmount()
        with lab.kernel(image, "data=journal" if turn == 1 else "rw") as root:
            take_turn(root)
            shown = tree.snapshot(root)
            if is_dirty:
                fsync_path(root / "file")
                image = image.copy(f"turn{turn}")
    replay_with_aiosfs(lab, image)
    tree.assert_same(shown, lab.assert_reads_like_kernel(image), "in the end", ignore=("atime",))
