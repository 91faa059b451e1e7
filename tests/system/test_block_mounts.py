"""Root's mount of a block device is a fuseblk mount, for which umount and sync wait."""

import errno
import os
import signal
from contextlib import suppress

import pytest

from harness.calls import assert_holds, fails_with, noise, syncfs
from harness.host import AIOSCTL, AIOSFS, MIB, broker_of, mounts, process_state, run, wait_until

DATA = noise(6 * MIB)
KERNEL = tuple(map(int, os.uname().release.split(".")[:2]))


def assert_in_use(device):
    with fails_with(errno.EBUSY):
        os.open(device, os.O_RDONLY | os.O_EXCL)


def test_umount_returns_with_the_volume_clean_and_free(lab, transport):
    image = lab.image()
    device, lock = lab.loop(image), lab.new_path("lock")
    mount = lab.mount(device, f"transport={transport},lockfile={lock}")
    assert mounts()[mount.root]["type"] == "fuseblk.aiosfs"
    assert mounts()[mount.root]["source"] == str(device)
    assert_in_use(device)
    (mount.root / "file").write_bytes(DATA)
    script = f"""
        umount -i {mount.root}
        test ! -e {lock}
        flock --nonblock {image} true
        cp {image} {image}.copy
        e2fsck -fp {device}
    """
    run("sh", "-ec", script)
    assert mount.wait() == 0
    assert mount.log() == ""
    image.path = image.path.with_suffix(".copy")
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "file", DATA)


@pytest.mark.skipif(KERNEL < (6, 18), reason="Linux passes syncfs on from 6.18")
def test_syncfs_commits(lab, transport):
    image = lab.image()
    mount = lab.mount(lab.loop(image), f"transport={transport},commit=600")
    (mount.root / "file").write_bytes(DATA)
    syncfs(mount.root)
    mount.crash()
    image.assert_clean()
    with lab.kernel(mount.source, "ro") as root:
        assert_holds(root / "file", DATA)


def test_a_signal_unmounts_and_frees_the_device(lab, transport):
    mount = lab.mount(lab.loop(lab.image()), f"transport={transport}")
    (mount.root / "file").write_bytes(DATA)
    os.kill(mount.pid, signal.SIGTERM)
    assert mount.wait() == 0
    with lab.kernel(mount.source, "ro") as root:
        assert_holds(root / "file", DATA)


@pytest.mark.parametrize("access", ["ro", "rw"])
def test_a_second_mount_is_refused_and_leaves_the_first_alone(lab, access):
    mount = lab.mount(lab.loop(lab.image()), access)
    assert "already mounted" in lab.refusal(mount.source, "-o", access)
    assert os.listdir(mount.root) == ["lost+found"]
    mount.unmount()


def test_a_name_of_the_users_choice_keeps_the_plain_mount(lab):
    other = lab.loop(lab.image())
    mount = lab.mount(lab.loop(lab.image()), f"fsname={other}")
    assert mounts()[mount.root]["type"] == "fuse.aiosfs"
    assert mounts()[mount.root]["source"] == str(other)
    assert_in_use(mount.source)
    mount.unmount()


def test_a_refused_fuseblk_mount_falls_back_and_keeps_the_claim(lab, monkeypatch):
    # The leak check cannot run under a tracer.
    monkeypatch.setenv("ASAN_OPTIONS", os.environ["ASAN_OPTIONS"] + ":detect_leaks=0")
    trace = lab.new_path("trace")
    refuse_once = [
        "strace",
        "-D",
        "-o",
        trace,
        "--trace=mount",
        "--inject=mount:error=EBUSY:when=1",
    ]
    mount = lab.mount(lab.loop(lab.image()), wrapper=refuse_once)
    assert "fuseblk.aiosfs" in trace.read_text()
    assert mounts()[mount.root]["type"] == "fuse.aiosfs"
    assert_in_use(mount.source)
    mount.unmount()
    assert mount.log() == ""


def test_a_user_namespace_keeps_the_plain_mount(lab):
    device, root = lab.loop(lab.image()), lab.new_folder()
    script = f"{AIOSFS} {device} {root}; findmnt -no FSTYPE {root}; {AIOSCTL} umount {root}"
    result = run("unshare", "--map-root-user", "--mount", "sh", "-ec", script)
    assert (result.stdout, result.stderr) == ("fuse.aiosfs\n", "")


@pytest.mark.parametrize("has_broker", [True, False])
def test_a_daemon_can_be_killed_as_the_last_process_of_its_namespace(lab, transport, has_broker):
    """Its death unmounts the volume, and that must not wait for its reply."""
    device, root, control = lab.loop(lab.image()), lab.new_folder(), lab.new_folder("fusectl")
    script = f"""
        {AIOSFS} {device} {root} -o transport={transport}
        {AIOSCTL} stats {root} | awk '$1 == "pid" {{ print $2 }}'
    """
    pid = int(run("unshare", "--mount", "sh", "-ec", script).stdout)
    broker = broker_of(pid)
    if not has_broker:
        os.kill(broker, signal.SIGKILL)
        wait_until(lambda: process_state(broker) == "Z", "the broker to die")
    os.kill(pid, signal.SIGKILL)
    try:
        for each in (pid, broker):
            wait_until(lambda each=each: os.waitpid(each, os.WNOHANG)[0] == each, "it to die", 10)
    except AssertionError:
        number = device.stat().st_rdev
        run("mount", "-t", "fusectl", "none", control)
        with suppress(OSError):
            (control / str(os.major(number) << 20 | os.minor(number)) / "abort").write_text("1")
        raise
    run("e2fsck", "-fp", device)


@pytest.mark.parametrize("kernel", ["6.12", "6.1"])
def test_the_last_process_can_be_killed_on_older_kernels(lab, guest, kernel):
    """It matters which of its threads ends last, so it is tried many times."""
    script = """
        for round in $(seq 12); do
            pid=$(unshare --mount sh -ec "
                $BUILD/aiosfs /dev/nvme0n1 $mnt -o backend=uring
                $BUILD/aiosctl stats $mnt" | awk '$1 == "pid" { print $2 }')
            broker=$(cat /proc/$pid/task/$pid/children)
            kill -KILL $broker
            until grep -q zombie /proc/${broker% }/status; do sleep 0.02; done
            kill -KILL $pid
            timeout 10 tail -s 0.02 --pid=$pid -f /dev/null
            echo $round >rounds
        done
    """
    guest.run(lab.image(), script, kernel=kernel, timeout=90)
    assert guest.text("rounds") == "12\n"


@pytest.mark.parametrize("kernel", ["6.12", "6.1"])
def test_an_nvme_namespace(lab, guest, kernel):
    image = lab.image()
    (guest.folder / "payload").write_bytes(DATA[:MIB])
    script = """
        mount_volume /dev/ng0n1
        findmnt -rno FSTYPE,SOURCE $mnt >shown
        cp payload $mnt/file
        dumpe2fs -h /dev/nvme0n1 >/dev/null 2>&1
        "$BUILD/aiosctl" sync $mnt
        dumpe2fs -h /dev/nvme0n1 >synced 2>&1
        cp payload $mnt/last
        umount -i $mnt
        mount -t ext4 -o ro,noload /dev/nvme0n1 $mnt
        cmp payload $mnt/last
        umount $mnt
        wait $daemon
    """
    guest.run(image, script, kernel=kernel, timeout=120)
    assert guest.text("shown") == "fuseblk.aiosfs /dev/nvme0n1\n"
    assert "needs_recovery" not in guest.text("synced")
    image.assert_clean()
