"""A group whose bitmap is damaged is given up, and the other groups go on working."""

import errno
import os
import re

import pytest

from harness import samples
from harness.calls import assert_holds, fails_with, fsync_path, noise, opened, opened_across_crash
from harness.host import AIOSFS, MIB, run, wait_until

BLOCK = 4096
GROUPS = 4
INODES_PER_GROUP = 64


@pytest.fixture
def image(lab):
    """The file `old` takes most of group 0."""
    image = lab.image(block=BLOCK, mke2fs=["-g", 4096, "-N", GROUPS * INODES_PER_GROUP, "-m", 0])
    source = lab.new_folder("source") / "old"
    source.write_bytes(noise(12 * MIB))
    image.debugfs(f"write {source} old", write=True)
    return image


def free_in_groups(image, what):
    groups = image.groups(damaged=True)
    return [int(re.search(rf"(\d+) free {what}", group)[1]) for group in groups]


def break_checksum(image, kind):
    image.flip(image.bitmap_block(kind) * BLOCK + 4)


def set_count(image, group, field, count):
    image.debugfs(f"set_bg {group} {field} {count}", f"set_bg {group} checksum calc", write=True)


def show_as_free(image, pblk):
    """With a good checksum and a count to match, so that the bitmap loads."""
    count = free_in_groups(image, "blocks")[0]
    image.debugfs(f"freeb {pblk}", write=True)
    set_count(image, 0, "free_blocks_count", count + 1)


def allocate_a_block(root):
    (root / "small").write_bytes(b"small")
    fsync_path(root / "small")


def use_up_inodes(root):
    names = []
    with fails_with(errno.ENOSPC):
        for number in range(GROUPS * INODES_PER_GROUP):
            (root / str(number)).touch()
            names.append(str(number))
    assert os.statvfs(root).f_ffree == 0
    return names


def stop(mount):
    run("umount", mount.root)
    assert mount.wait() == 0


def test_its_blocks_are_promised_to_no_write(lab, image):
    break_checksum(image, "Block")
    mount = lab.mount(image, "errors=continue")
    allocate_a_block(mount.root)
    accepted = samples.fill(mount.root / "filler")
    assert len(accepted) > 32 * MIB
    assert os.statvfs(mount.root).f_bavail * BLOCK < MIB
    assert mount.log().count("damaged") == 1
    stop(mount)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "filler", accepted)


def test_freeing_its_blocks_takes_none_from_accepted_data(lab, image):
    show_as_free(image, 1)
    mount = lab.mount(image, "errors=continue")
    allocate_a_block(mount.root)
    assert "damaged" in mount.log()
    with opened(mount.root / "filler") as fd:
        os.posix_fallocate(fd, 0, os.statvfs(mount.root).f_bavail * BLOCK - 12 * MIB)
    accepted = noise(6 * MIB)
    (mount.root / "accepted").write_bytes(accepted)
    os.truncate(mount.root / "old", 0)
    fsync_path(mount.root / "accepted")
    rest = samples.fill(mount.root / "rest")
    stop(mount)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "accepted", accepted)
        assert_holds(root / "rest", rest)


def test_damage_that_fstrim_finds_gives_it_up(lab, image):
    show_as_free(image, 1)
    healthy = sum(free_in_groups(image, "blocks")[1:])
    mount = lab.mount(image, "errors=continue")
    assert run("fstrim", mount.root, check=False).returncode != 0
    assert os.statvfs(mount.root).f_bfree == healthy
    stop(mount)


def test_damage_that_a_truncation_finds_gives_it_up(lab, image):
    show_as_free(image, image.extents("old")[-1].pblk)
    healthy = sum(free_in_groups(image, "blocks")[1:])
    mount = lab.mount(image, "errors=continue")
    with fails_with(errno.EUCLEAN):
        os.truncate(mount.root / "old", 0)
    assert os.statvfs(mount.root).f_bfree == healthy
    run("umount", mount.root)
    assert mount.wait() in (0, 32)


def test_inodes_come_from_the_other_groups(lab, image):
    break_checksum(image, "Inode")
    mount = lab.mount(image, "errors=continue")
    names = use_up_inodes(mount.root)
    assert len(names) == (GROUPS - 1) * INODES_PER_GROUP
    assert mount.log().count("damaged") == 1
    stop(mount)
    assert run("e2fsck", "-fy", image, check=False).returncode in (0, 1)
    with lab.kernel(image, "ro") as root:
        assert {path.name for path in root.iterdir()} == {*names, "old", "lost+found"}


def test_its_inodes_go_with_a_block_bitmap_that_cannot_be_initialised(lab, image):
    assert "BLOCK_UNINIT" in image.groups()[1]
    set_count(image, 1, "free_blocks_count", 100)
    mount = lab.mount(image, "errors=continue")
    use_up_inodes(mount.root)
    assert mount.log().count("damaged") == 1
    stop(mount)


def test_an_inode_freed_in_it_does_not_count_as_free(lab, image):
    break_checksum(image, "Inode")
    mount = lab.mount(image, "errors=continue")
    use_up_inodes(mount.root)
    # The next read of the bitmap is good.
    break_checksum(image, "Inode")
    before = os.statvfs(mount.root).f_bfree
    (mount.root / "old").unlink()
    wait_until(lambda: os.statvfs(mount.root).f_bfree >= before + 12 * MIB // BLOCK, "the delete")
    fsync_path(mount.root)
    assert os.statvfs(mount.root).f_ffree == 0
    stop(mount)


def test_the_superblock_still_counts_it(lab, image):
    break_checksum(image, "Block")
    break_checksum(image, "Inode")
    mount = lab.mount(image, "errors=continue")
    allocate_a_block(mount.root)
    stop(mount)
    for what in ("blocks", "inodes"):
        assert int(image.header()[f"Free {what}"]) == sum(free_in_groups(image, what))


def test_a_bitmap_that_cannot_be_read_for_a_while_is_not_given_up(lab):
    image = lab.image(block=BLOCK, mke2fs=["-g", 8192])
    # With the image open here there is no lease, so the volume stays awake and writes nothing.
    with image.path.open("rb"):
        mount = lab.mount(image, "errors=continue,commit=600")
        assert not (mount.root / "folder").exists()
        os.utime(mount.root)
        fsync_path(mount.root)
        rest = image.read(BLOCK, image.path.stat().st_size)
        os.truncate(image, BLOCK)
        with fails_with(errno.EIO):
            (mount.root / "folder").mkdir()
        image.write(BLOCK, rest)
    (mount.root / "folder").mkdir()
    mount.unmount()
    image.assert_clean()


@pytest.mark.parametrize("kinds", [["Inode"], ["Inode", "Block"]])
def test_a_create_that_turns_the_mount_read_only_makes_nothing(lab, image, kinds):
    for kind in kinds:
        break_checksum(image, kind)
    mount = lab.mount(image, "errors=remount-ro")
    with opened(mount.root / "old", os.O_WRONLY) as fd:
        os.write(fd, b"accepted")
        with fails_with(errno.EBADMSG):
            (mount.root / "new").touch()
        os.fsync(fd)
    assert not (mount.root / "new").exists()
    stop(mount)


def test_a_create_that_succeeds_despite_damage_says_so(lab, image):
    """The name needs a new block, which another group gives."""
    with lab.kernel(image) as root:
        for number in range(BLOCK // 208):
            (root / f"{number:0200}").touch()
    break_checksum(image, "Block")
    mount = lab.mount(image, "errors=remount-ro")
    with opened(mount.root / ("n" * 200)) as fd, fails_with(errno.EROFS):
        os.write(fd, b"refused")
    assert (mount.root / ("n" * 200)).exists()
    stop(mount)


def test_the_allocation_that_finds_the_damage_leaves_what_is_promised(lab):
    """The damaged group is the first to be tried, and the other is small.

    Under this commit mode an image delays allocation, as a block device does.
    """
    image = lab.image(36 * MIB, block=BLOCK, mke2fs=["-g", 8192, "-N", 64, "-m", 0])
    break_checksum(image, "Block")
    mount = lab.mount(image, "errors=continue,commit=600,commit_mode=overlap")
    accepted = noise(MIB)
    (mount.root / "accepted").write_bytes(accepted)
    assert "damaged" not in mount.log()
    with opened(mount.root / "filler") as fd:
        with fails_with(errno.ENOSPC):
            os.posix_fallocate(fd, 0, 16 * MIB)
        os.pwrite(fd, b"fits", MIB)
        os.fsync(fd)
    fsync_path(mount.root / "accepted")
    stop(mount)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "accepted", accepted)


@pytest.mark.parametrize("errors", ["continue", "remount-ro"])
@pytest.mark.parametrize("make", [os.mkdir, lambda path: os.symlink("t" * 200, path)])
def test_finding_the_only_group_damaged_aborts_nothing(lab, make, errors):
    image = lab.image(block=BLOCK)
    break_checksum(image, "Block")
    mount = lab.mount(image, f"errors={errors}")
    (mount.root / "before").touch()
    with fails_with(errno.ENOSPC):
        make(mount.root / "new")
    assert "damaged" in mount.log()
    stop(mount)
    with lab.kernel(image, "ro") as root:
        assert {path.name for path in root.iterdir()} == {"before", "lost+found"}


@pytest.mark.parametrize("kind", ["Block", "Inode"])
@pytest.mark.parametrize("is_orphan", [False, True])
def test_deleting_from_it_loses_nothing_else(lab, image, kind, is_orphan):
    break_checksum(image, kind)
    mount = lab.mount(image, "errors=continue")
    allocate_a_block(mount.root)
    (mount.root / "accepted").write_bytes(b"accepted")
    if is_orphan:
        with opened_across_crash(mount.root / "old"):
            (mount.root / "old").unlink()
            fsync_path(mount.root / "accepted")
            fsync_path(mount.root)
            mount.crash()
        mount = lab.mount(image, "errors=continue")
    else:
        (mount.root / "old").unlink()
    stop(mount)
    assert run("e2fsck", "-fy", image, check=False).returncode in (0, 1)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "accepted", b"accepted")
        assert {path.name for path in root.rglob("*")} == {"small", "accepted", "lost+found"}


@pytest.mark.parametrize("kind", ["Block", "Inode"])
@pytest.mark.parametrize("errors", ["remount-ro", "panic"])
def test_an_orphan_in_it_fails_one_mount_only(lab, image, kind, errors):
    with lab.kernel(image) as root, opened(root / "old"):
        (root / "old").unlink()
        fsync_path(root)
        image = image.copy("dirty")
    # Replayed first, since the log may hold a good copy of the bitmap.
    image.debugfs("journal_run", write=True)
    break_checksum(image, kind)
    result = run(AIOSFS, "-o", f"errors={errors}", image, lab.new_folder(), check=False)
    assert result.returncode == 32
    assert "damaged" in result.stderr
    mount = lab.mount(image, f"errors={errors}")
    assert os.listdir(mount.root) == ["lost+found"]
    stop(mount)
