"""Usage is exact, which e2fsck judges, and limits hold. guest_features.py compares with Linux."""

import errno
import mmap
import os
import struct
import threading
import time

import pytest

from harness import calls, samples, tree
from harness.calls import as_user, assert_holds, fails_with, noise, opened
from harness.host import KIB, MIB, run

USER = 7


def limited_image(lab, *, hard_kib=0, soft_kib=0, inodes=0, grace_s=1, features=""):
    image = lab.image(features=f"quota{features}")
    mount = lab.mount(image)
    (mount.root / "home").mkdir()
    os.chown(mount.root / "home", USER, USER)
    mount.unmount()
    start = image.extents("<3>")[0].pblk * 4096
    blocks = b"".join(image.read(e.pblk * 4096, e.length * 4096) for e in image.extents("<3>"))
    at = blocks.index(struct.pack("<II3Q", USER, 0, 0, 0, 1))
    extent = next(e for e in reversed(image.extents("<3>")) if e.lblk <= at // 4096)
    place = (extent.pblk - extent.lblk) * 4096 + at
    image.write(place + 8, struct.pack("<5Q", inodes, 0, 1, hard_kib, soft_kib))
    image.write(start + 8, struct.pack("<I", grace_s))
    return image


def write_until_refused(path):
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd, fails_with(errno.EDQUOT):
        for _ in range(1000):
            os.write(fd, noise(4096))
    return path.stat().st_size


@pytest.mark.parametrize("features", ["quota", "quota,project,bigalloc", "quota,^has_journal"])
def test_usage_follows_every_change(lab, features, medium):
    mount = lab.mount_on(medium, lab.image(128 * MIB, block=1024, features=features))
    samples.populate(mount.root / "kept")
    samples.populate(mount.root / "doomed")
    for number, name in enumerate(tree.snapshot(mount.root / "kept")):
        os.chown(
            mount.root / "kept" / name, number * 13_000_003, number % 20, follow_symlinks=False
        )
    with opened(mount.root, os.O_TMPFILE | os.O_RDWR) as fd:
        os.write(fd, noise(MIB))
        os.fchown(fd, 5, 5)
        calls.link_descriptor(fd, mount.root / "named")
    calls.rename(mount.root / "named", mount.root / "kept/size-4097", calls.WHITEOUT)
    run("rm", "-r", mount.root / "doomed")
    mount.unmount()
    mount.image.assert_clean()


def test_usage_is_right_after_a_kill_with_a_file_open(lab):
    mount = lab.mount(lab.image(features="quota"))
    with calls.opened_across_crash(mount.root / "file") as fd:
        os.write(fd, noise(MIB))
        os.fchown(fd, USER, USER)
        (mount.root / "file").unlink()
        mount.crash()
    lab.mount(mount.image).unmount()
    mount.image.assert_clean()


def test_a_volume_that_was_mounted_read_only(lab):
    mount = lab.mount(lab.image(features="quota"), "ro")
    mount.make_writable()
    (mount.root / "file").write_bytes(noise(9000))
    mount.unmount()
    mount.image.assert_clean()


def test_projects_are_inherited_and_kept_apart(lab):
    mount = lab.mount(lab.image(features="quota,project"))
    project = mount.root / "tree"
    project.mkdir()
    run("chattr", "-p", 42, "+P", project)
    (project / "below").mkdir()
    (project / "below/file").write_bytes(noise(9000))
    (mount.root / "other").write_bytes(noise(9000))
    for bring_in in (os.link, os.rename):
        with fails_with(errno.EXDEV):
            bring_in(mount.root / "other", project / "other")
    run("chattr", "-p", 42, mount.root / "other")
    os.rename(mount.root / "other", project / "other")
    assert run("lsattr", "-p", project / "below/file").stdout.split()[0] == "42"
    mount.unmount()
    mount.image.assert_clean()
    assert mount.image.inode_field("tree/below", "Project") == "42"

    plain = lab.mount(lab.image()).root
    assert "not supported" in run("chattr", "-p", 1, plain, check=False).stderr


def test_a_hard_limit_holds_for_every_way_to_take_blocks(lab, medium):
    mount = lab.mount_on(medium, limited_image(lab, hard_kib=404), "kernel,usrquota")
    home = mount.root / "home"
    with as_user(USER):
        assert write_until_refused(home / "file") == 400 * KIB
        for take in (
            lambda: (home / "folder").mkdir(),
            lambda: (home / "link").symlink_to("x" * 100),
            lambda: os.setxattr(home / "file", "user.note", bytes(500)),
        ):
            with fails_with(errno.EDQUOT):
                take()
        (home / "file").unlink()
        with opened(home / "other") as fd, fails_with(errno.EDQUOT):
            calls.fallocate(fd, 0, 0, MIB)
        assert (home / "other").stat().st_blocks == 800
    with (home / "other").open("ab") as by_root:
        by_root.write(noise(MIB))
    mount.unmount()
    mount.image.assert_clean()


def test_writers_at_once_share_one_limit(lab, medium):
    mount = lab.mount_on(medium, limited_image(lab, hard_kib=2004), "kernel,usrquota")
    paths = [mount.root / f"home/{number}" for number in range(4)]
    with as_user(USER):
        threads = [threading.Thread(target=write_until_refused, args=[path]) for path in paths]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    # The rest is for extent trees.
    assert 1960 * KIB <= sum(path.stat().st_size for path in paths) <= 2000 * KIB


def test_a_soft_limit_holds_once_its_grace_has_ended(lab):
    mount = lab.mount(limited_image(lab, soft_kib=20, grace_s=2), "kernel,usrquota")
    with as_user(USER):
        (mount.root / "home/file").write_bytes(noise(40 * KIB))
    time.sleep(2.1)
    for _ in range(2):
        with as_user(USER):
            assert write_until_refused(mount.root / "home/file") == 40 * KIB
        mount.remount()
    with as_user(USER):
        (mount.root / "home/file").write_bytes(noise(60 * KIB))


def test_an_inode_limit_counts_values_in_inodes(lab):
    mount = lab.mount(limited_image(lab, inodes=3, features=",ea_inode"), "kernel,usrquota")
    with as_user(USER):
        (mount.root / "home/file").touch()
        os.setxattr(mount.root / "home/file", "user.a", noise(9000))
        with fails_with(errno.EDQUOT):
            (mount.root / "home/more").touch()
        os.removexattr(mount.root / "home/file", "user.a")
        (mount.root / "home/more").touch()
    mount.unmount()
    mount.image.assert_clean()


def test_stores_to_a_mapping_are_kept_past_a_limit(lab):
    mount = lab.mount(limited_image(lab, hard_kib=20), "kernel,usrquota")
    with as_user(USER), opened(mount.root / "home/file") as fd:
        os.ftruncate(fd, MIB)
        with mmap.mmap(fd, 0) as pages:
            pages[:] = noise(MIB)
    mount.remount()
    assert_holds(mount.root / "home/file", noise(MIB))


def test_limits_need_their_option_and_the_option_its_feature(lab):
    image = limited_image(lab, hard_kib=20)
    assert "prjquota" in lab.refusal(image, "-o", "usrquota,prjquota")
    assert "writeback_cache" in lab.refusal(image, "-o", "usrquota,writeback_cache")
    assert "tune2fs" in lab.refusal(lab.image(), "-o", "quota")
    mount = lab.mount(image, "kernel,usrquota,noquota,grpquota")
    with as_user(USER):
        (mount.root / "home/file").write_bytes(noise(MIB))


def test_a_damaged_quota_file_leaves_the_volume_readable(lab):
    image = lab.image(features="quota")
    image.flip(image.extents("<3>")[0].pblk * 4096)
    assert "bad quota header" in lab.refusal(image)
    assert os.listdir(lab.mount(image, "ro").root) == ["lost+found"]


def test_no_name_leads_to_a_quota_file(lab):
    image = lab.image(features="quota,project")
    image.debugfs(f"ln <{image.header()['Project quota inode']}> name", write=True)
    with fails_with(errno.EUCLEAN):
        os.stat(lab.mount(image).root / "name")
