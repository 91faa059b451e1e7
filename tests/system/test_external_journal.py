"""Volumes whose journal is on another device."""

import errno
import os

import pytest

from harness import calls, samples, tree
from harness.calls import assert_holds, fails_with, noise
from harness.host import run


@pytest.mark.parametrize("block", [1024, 4096])
def test_it_is_found_by_its_uuid_and_used(lab, block, medium):
    image, journal, _ = lab.image_with_journal(block=block)
    before = journal.digest()
    mount = lab.mount_on(medium, image)
    samples.populate(mount.root / "ours")
    lab.verify(mount)
    assert journal.digest() != before


@pytest.mark.parametrize("replayer", ["aiosfs", "remount", "kernel", "e2fsck"])
@pytest.mark.parametrize("block", [1024, 4096])
def test_what_was_synced_is_replayed(lab, block, replayer):
    image, journal, device = lab.image_with_journal(block=block)
    mount = lab.mount(image, f"commit=600,journal_dev={device.stat().st_rdev}")
    for number in range(30):
        (mount.root / str(number)).write_bytes(noise(number * 20_000))
        calls.fsync_path(mount.root / str(number))
    mount.crash()
    assert image.needs_recovery()
    if replayer == "e2fsck":
        assert run("e2fsck", "-p", "-j", device, image, check=False).returncode <= 1
    elif replayer == "aiosfs":
        lab.mount(image, f"journal_path={device}").unmount()
    elif replayer == "remount":
        before = image.digest(), journal.digest()
        mount = lab.mount(image, "ro")
        assert_holds(mount.root / "29", noise(29 * 20_000))
        assert (image.digest(), journal.digest()) == before
        mount.make_writable()
        (mount.root / "more").touch()
        mount.unmount()
    with lab.kernel(image) as root:
        for number in range(30):
            assert_holds(root / str(number), noise(number * 20_000))
    image.assert_clean()


@pytest.mark.parametrize("log_medium", ["image", "device"])
def test_an_image_keeps_what_had_returned_at_a_kill(lab, log_medium):
    image, journal, device = lab.image_with_journal()
    if log_medium == "image":
        run("losetup", "--detach", lab.loops.pop(lab.loops.index(device)))
    log = journal if log_medium == "image" else device
    mount = lab.mount(image, f"commit=600,journal_path={log}")
    for number in range(30):
        (mount.root / str(number)).write_bytes(noise(number * 20_000))
    mount.crash()
    if log_medium == "image":
        device = lab.loop(journal)  # another test may have taken the number that the volume names
    with lab.kernel(image, f"rw,journal_path={device}") as root:
        for number in range(30):
            assert_holds(root / str(number), noise(number * 20_000))
    image.assert_clean()


@pytest.mark.parametrize("features", [None, "fast_commit"])
def test_the_kernels_log_is_replayed_from_a_file(lab, features):
    image, journal, _ = lab.image_with_journal(features=features)
    with lab.kernel(image, "commit=600") as root:
        samples.populate(root / "theirs")
        calls.syncfs(root)
        for name in "abc":
            (root / name).write_bytes(noise(9000))
            calls.fsync_path(root / name)
        expected = tree.snapshot(root)
        dirty, log = image.copy("dirty"), journal.copy("log")
    mount = lab.mount(dirty, f"journal_path={log}")
    tree.assert_same(expected, tree.snapshot(mount.root), "after the replay", ["mtime", "ctime"])
    mount.unmount()
    run("e2fsck", "-fn", "-j", log, dirty)


def test_without_it_the_volume_is_only_read(lab):
    image, _, device = lab.image_with_journal()
    run("losetup", "--detach", lab.loops.pop(lab.loops.index(device)))
    mount = lab.mount(image)
    assert "journal_path=" in mount.log()
    with fails_with(errno.EROFS):
        os.mknod(mount.root / "file")


def test_a_journal_that_is_wrong_or_in_use_is_refused(lab):
    image, _, device = lab.image_with_journal()
    other, _, others_device = lab.image_with_journal()
    assert "another UUID" in lab.refusal(image, "-o", f"journal_path={others_device}")
    assert "no journal device" in lab.refusal(image, "-o", f"journal_path={other}")
    assert "no external journal" in lab.refusal(lab.image(), "-o", f"journal_path={device}")
    twin = image.copy("twin")
    lab.mount(image)
    assert "in use" in lab.refusal(twin, "-o", f"journal_path={device}")
