"""Starting and stopping the daemon."""

import errno
import os
import signal
import time

import pytest

from harness import samples
from harness.calls import assert_holds, fails_with, noise, opened, opened_across_crash
from harness.host import AIOSCTL, AIOSFS, MIB, cpu_ticks, mounts, run

DATA = noise(2 * MIB + 3)


def assert_kept(lab, image):
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "file", DATA)


def test_help_names_the_arguments_and_options(lab):
    result = run(AIOSFS, "--help", check=False)
    for word in ("SOURCE", "MOUNTPOINT", "cache_size", "transport"):
        assert word in result.stdout + result.stderr


@pytest.mark.parametrize("access", ["ro", "rw"])
@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_normal_mount_prints_nothing(lab, background, access):
    """Scenario 13."""
    mount = lab.mount_as_given(lab.image(mke2fs=["-t", "ext3"]), access, background=background)
    assert os.listdir(mount.root) == ["lost+found"]
    assert mounts()[mount.root]["source"] == str(mount.source)
    mount.unmount()
    assert mount.log() == ""


def test_the_background_daemon_lets_go_of_its_caller(lab, transport):
    mount = lab.mount(lab.image(), f"transport={transport}", background=True)
    assert os.getsid(mount.pid) != os.getsid(0)
    assert os.readlink(f"/proc/{mount.pid}/cwd") == "/"
    (mount.root / "file").write_bytes(DATA)
    mount.unmount()
    assert_kept(lab, mount.source)


def test_relative_paths_with_odd_characters_and_options_first(lab):
    image = lab.image().copy("an image, with a comma")
    root = lab.folder / "mount point"
    root.mkdir()
    run(AIOSFS, "-o", "rw", "-o", "noatime", image.path.name, root.name, cwd=lab.folder)
    mount = lab.adopt(image, root)
    (root / "file").write_bytes(DATA)
    run(AIOSCTL, "umount", f"{root.name}/", cwd=lab.folder)
    assert mount.wait() == 0
    assert_kept(lab, image)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_signal_unmounts_cleanly(lab, transport, number, background):
    mount = lab.mount(lab.image(), f"transport={transport},commit=600", background=background)
    (mount.root / "file").write_bytes(DATA)
    os.kill(mount.pid, number)
    assert mount.wait() == 0
    assert mount.root not in mounts()
    assert_kept(lab, mount.source)


def test_a_signal_unmounts_cleanly_while_files_are_open(lab, transport):
    mount = lab.mount(lab.image(), f"transport={transport}")
    with (
        opened_across_crash(mount.root / "file") as named,
        opened_across_crash(mount.root / "unlinked") as unlinked,
    ):
        (mount.root / "unlinked").unlink()
        os.write(named, DATA)
        os.write(unlinked, DATA)
        os.kill(mount.pid, signal.SIGTERM)
        assert mount.wait() == 0
    assert mount.root not in mounts()
    assert_kept(lab, mount.source)


@pytest.mark.parametrize("command", ["umount", "fusermount3 -u"])
def test_the_usual_unmount_commands_end_the_daemon(lab, transport, command):
    mount = lab.mount(lab.image(), f"transport={transport}")
    (mount.root / "file").write_bytes(DATA)
    run(*command.split(), mount.root)
    assert mount.wait() == 0
    assert_kept(lab, mount.source)


def test_an_idle_mount_uses_no_processor(lab, transport):
    def seconds_used():
        return cpu_ticks(mount.pid) / os.sysconf("SC_CLK_TCK")

    mount = lab.mount(lab.image(), f"transport={transport}")
    with opened(mount.root / "file") as fd:
        os.write(fd, DATA)
        os.fsync(fd)
    time.sleep(0.5)
    before = seconds_used()
    time.sleep(1.5)
    assert seconds_used() - before < 0.1
    mount.unmount()


def test_read_only_mounts_coexist_and_never_write(lab):
    image = lab.image()
    with lab.kernel(image) as root:
        samples.populate(root)
        (root / "file").write_bytes(DATA)
    before = (image.digest(), image.path.stat().st_mtime_ns)
    pair = [lab.mount(image, "ro,strictatime"), lab.mount(image, "ro")]
    for mount in pair:
        assert_holds(mount.root / "file", DATA)
        with fails_with(errno.EROFS):
            (mount.root / "file").write_bytes(b"")
        with fails_with(errno.EROFS):
            (mount.root / "new").mkdir()
        assert mount.stats()["read_only"] is True
    for mount in pair:
        mount.unmount()
    assert (image.digest(), image.path.stat().st_mtime_ns) == before


@pytest.mark.parametrize("sector", [512, 4096])
@pytest.mark.parametrize("direct", ["off", "on"])
def test_a_block_device(lab, sector, direct):
    image = lab.image()
    mount = lab.mount(lab.loop(image, "--sector-size", sector, f"--direct-io={direct}"))
    assert mount.stats()["backend"] == "uring"
    samples.populate(mount.root)
    lab.verify(mount, image)


def test_a_write_protected_device_mounts_only_read_only(lab):
    device = lab.loop(lab.image(), "--read-only")
    assert str(device) in lab.refusal(device, "-o", "rw")
    for options, lines in (("ro", 0), ("", 1)):
        mount = lab.mount(device, options)
        assert os.listdir(mount.root) == ["lost+found"]
        assert "ro" in mounts()[mount.root]["options"]
        mount.unmount()
        assert len(mount.log().splitlines()) == lines
