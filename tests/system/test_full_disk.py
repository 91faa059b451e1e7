"""With no block or no inode left, the ways to make room still work."""

import errno
import itertools
import os

import pytest

from harness import samples
from harness.calls import as_user, assert_holds, fails_with, fsync_path, noise, opened
from harness.host import KIB, MIB, NOBODY


def use_up_blocks(folder):
    with opened(folder / "filler") as fd, fails_with(errno.ENOSPC):
        while True:
            os.write(fd, bytes(64 * KIB))
    # Writeback has returned what was reserved in excess; directories take it block by block.
    fsync_path(folder / "filler")
    with fails_with(errno.ENOSPC):
        for number in itertools.count():
            (folder / str(number)).mkdir()
    assert os.statvfs(folder).f_ffree > 0


def use_up_inodes(folder):
    with fails_with(errno.ENOSPC):
        for number in itertools.count():
            (folder / str(number)).touch()
    assert os.statvfs(folder).f_ffree == 0


@pytest.mark.parametrize("user", [0, NOBODY], ids=["root", "user"])
@pytest.mark.parametrize("use_up", [use_up_blocks, use_up_inodes])
@pytest.mark.parametrize("action", ["delete", "truncate", "rename"])
def test_room_can_be_made(lab, use_up, action, user):
    mount = lab.mount(lab.image(8 * MIB, block=1024, mke2fs=["-N", 512]), "kernel")
    root = mount.root
    root.chmod(0o777)
    scattered = samples.islands(1024, 200)
    with as_user(user):
        (root / "kept").write_bytes(noise(100 * KIB))
        with opened(root / "victim") as fd:
            for offset in range(0, len(scattered), 2048):
                os.pwrite(fd, scattered[offset : offset + 1024], offset)
        (root / "junk").mkdir()
        use_up(root / "junk")
        if action == "delete":
            (root / "victim").unlink()
            expected = {"kept": noise(100 * KIB)}
        elif action == "truncate":
            os.truncate(root / "victim", 2500)
            expected = {"kept": noise(100 * KIB), "victim": scattered[:2500]}
        else:
            (root / "kept").rename(root / "victim")
            expected = {"victim": noise(100 * KIB)}
    mount.remount()
    assert set(os.listdir(root)) == {"lost+found", "junk", *expected}
    for name, contents in expected.items():
        assert_holds(root / name, contents)
    lab.verify(mount)
