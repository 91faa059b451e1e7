"""The daemon gives up its rights before it reads a volume, and its broker gives none back."""

import fcntl
import os
import re
import select
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import calls, daemon
from harness.calls import opened
from harness.host import (
    AIOSCTL,
    AIOSFS,
    PROGRAMS,
    PROJECT,
    WITHOUT_IO_URING,
    broker_of,
    run,
    wait_until,
)

BY_RING = {"ring open", "ring unix", "ring tcp"}
ATTEMPTS = BY_RING | {"open", "new ring", "unix", "tcp", "spawn", "exec", "signal", "shared memory"}
MECHANISMS = ("capabilities_dropped", "no_new_privs", "seccomp", "landlock", "restricted_rings")
CAPABILITIES = {"cap_ipc_lock": 14, "cap_sys_admin": 21, "cap_sys_resource": 24, "cap_lease": 28}


def missing(mount):
    return {name for name in MECHANISMS if not mount.stats()["confinement"][name]}


@pytest.fixture
def escape(lab, monkeypatch):
    """Mount with programs/escape.c, and return the attempts that got through."""
    monkeypatch.setattr(daemon, "AIOSFS", PROGRAMS / "aiosfs_escape")
    file, program, trace = (lab.folder / name for name in ("file", "program", "trace"))
    file.write_text("no program")
    program.write_text(f"#!/bin/sh\n: >{trace}\n")
    for path in (file, program):
        path.chmod(0o777)
    with ExitStack() as stack:
        local = stack.enter_context(socket.socket(socket.AF_UNIX))
        local.bind(str(lab.folder / "socket"))
        local.listen()
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        segment = calls.checked(calls.libc.shmget(0, 1, 0o600))
        stack.callback(calls.libc.shmctl, segment, 0, None)
        targets = {"FILE": file, "PROGRAM": program, "SOCKET": local.getsockname()}
        for name, value in (targets | {"PORT": tcp.getsockname()[1], "SEGMENT": segment}).items():
            monkeypatch.setenv(f"ESCAPE_{name}", str(value))

        def attempt(options="", **how):
            mount = lab.mount(lab.image(), f"ro,{options}", **how)
            assert not (mount.root / "escape").exists()
            endings = dict(re.findall(r"attempt (.*): (\w+)$", mount.log(), re.M))
            through = {name for name, ending in endings.items() if ending == "succeeded"}
            assert set(endings) > ATTEMPTS
            assert through - ATTEMPTS == {"broker: read"}
            reached = select.select([local, tcp], [], [], 0)[0]
            assert (local in reached, tcp in reached) == ("unix" in through, "tcp" in through)
            assert trace.exists() == ("spawn" in through)
            return through & ATTEMPTS, missing(mount)

        yield attempt


def test_every_escape_fails(escape, transport):
    assert escape(f"transport={transport}") == (set(), set())


def test_every_escape_succeeds_with_confinement_off(escape):
    assert escape("confine=off") == (ATTEMPTS, set(MECHANISMS))


def test_every_escape_fails_without_landlock(escape):
    assert escape(wrapper=[PROGRAMS / "without_landlock"]) == (set(), {"landlock"})


def test_landlock_and_the_rings_hold_without_seccomp(escape, monkeypatch):
    monkeypatch.setenv("ESCAPE_WITHOUT_SECCOMP", "1")
    through, absent = escape()
    assert absent == {"seccomp"}
    assert not through & (BY_RING | {"open", "spawn", "exec"})


def test_without_io_uring_the_rest_is_in_force(lab):
    assert missing(lab.mount(lab.image(), wrapper=[WITHOUT_IO_URING])) == {"restricted_rings"}


def test_each_thread_has_only_what_the_statistics_say(lab, medium):
    mount = lab.mount_on(medium, lab.image(), "workers=3")
    kept = mount.stats()["confinement"]["capabilities_kept"].split()
    for_images = {"cap_lease", "cap_sys_resource"} if medium == "image" else set()
    assert set(kept) <= {"cap_ipc_lock"} | for_images
    mask = f"{sum(1 << CAPABILITIES[name] for name in kept):016x}"
    expected = {"CapEff": mask, "CapPrm": mask, "CapBnd": mask, "NoNewPrivs": "1", "Seccomp": "2"}
    threads = [
        dict(re.findall(r"^(\w+):\s*(.*)", (task / "status").read_text(), re.M))
        for task in Path(f"/proc/{mount.pid}/task").iterdir()
    ]
    ours = [thread for thread in threads if thread["Name"] == "aiosfs-worker"]
    ours += [thread for thread in threads if thread["Pid"] == str(mount.pid)]
    assert [{key: thread[key] for key in expected} for thread in ours] == [expected] * 4


def test_only_superblocks_are_read_before_that(lab):
    image = lab.image()
    trace = lab.new_path("trace")
    strace = ["strace", "-D", "-f", "-s0", "-o", trace, "-e", "trace=preadv,seccomp,pwritev2"]
    strace += ["-E", f"ASAN_OPTIONS={os.environ['ASAN_OPTIONS']}:detect_leaks=0"]
    lab.mount(image, "backend=sync,offset=0,workers=2", wrapper=strace).unmount()
    wait_until(lambda: "+++ exited" in trace.read_text(), "strace")
    before, _, after = trace.read_text().rpartition("seccomp(SECCOMP_SET_MODE_FILTER")
    offsets = r"preadv\(.*, (\d+)\) += [1-9]\d{3}"
    assert {int(offset) for offset in re.findall(offsets, before)} <= {0, 1024}
    assert "pwritev2" not in before
    assert max(int(offset) for offset in re.findall(offsets, after)) > 4096


def test_an_inherited_descriptor_stays_open_but_not_in_the_daemon(lab):
    image, root, lock = lab.image(), lab.new_folder(), lab.new_path("lock")
    with opened(lock) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        run(AIOSFS, image, root, pass_fds=[fd])
    mount = lab.adopt(image, root)
    assert lock not in {fd.readlink() for fd in Path(f"/proc/{mount.pid}/fd").iterdir()}
    assert run("flock", "--nonblock", lock, "true", check=False).returncode == 1
    mount.unmount()
    run("flock", "--nonblock", lock, "true")


def test_the_broker_holds_neither_source_nor_connection_and_ends_with_the_daemon(lab):
    mount = lab.mount(lab.image())
    broker = broker_of(mount.pid)
    held = {str(fd.readlink()) for fd in Path(f"/proc/{broker}/fd").iterdir()}
    assert not held & {str(mount.source), "/dev/fuse"}
    assert Path(f"/proc/{broker}/cmdline").read_text().startswith("aiosfs-broker\0")
    mount.kill()
    assert os.waitpid(broker, 0) == (broker, 0)


def test_nothing_is_lost_if_the_broker_is_killed(lab):
    mount = lab.mount(lab.image())
    os.kill(broker_of(mount.pid), signal.SIGKILL)
    (mount.root / "file").write_bytes(b"kept")
    lab.verify(mount)


def test_the_broker_never_waits_for_the_mount(lab):
    """A remount looks at the file of every loop device, and this one lies in the mount."""
    image = lab.image()
    with lab.kernel(image) as root:
        (root / "inner").write_bytes(bytes(4096))
    mount = lab.mount(image, "ro,attr_timeout=0,entry_timeout=0,workers=1")
    lab.loop(mount.root / "inner", "--read-only")
    run("mount", "-i", "-o", "remount,rw", mount.root)
    run("touch", mount.root / "new", timeout=20)


def test_the_broker_leaves_the_next_mount_with_that_number_alone(lab, monkeypatch):
    monkeypatch.setattr(daemon, "AIOSFS", PROGRAMS / "aiosfs_escape")
    monkeypatch.setenv("ESCAPE_AFTER_UNMOUNT", str(lab.folder / "replaced"))
    mount = lab.mount(lab.image(), "ro")
    number = mount.root.stat().st_dev
    run("umount", mount.root)
    # Other tests take numbers too, in which case the attempts have no mount of ours to find.
    for _ in range(8):
        other = lab.new_folder()
        run("mount", "-t", "tmpfs", "none", other)
        if other.stat().st_dev == number:
            break
    (lab.folder / "replaced").touch()
    mount.wait()
    assert re.findall(r"attempt .*: (\w+)$", mount.log(), re.M) == ["ENOTCONN"] * 2 + ["EROFS"]
    (other / "still writable").touch()


def test_a_daemon_in_the_background_reaches_syslog(lab, sandbox):
    image = lab.image()
    image.debugfs("mkdir damaged", "clri damaged", write=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(sandbox.folder / "log"))
        log.settimeout(30)
        prepare = "cp -a /dev/null dev/; ln -s $PWD/log dev/log; mount --bind dev /dev"
        script = f"""
            aiosfs -o ro {image} mnt
            denied ls mnt/damaged
            aiosctl stats mnt | sed -n 's/^pid[: ]*//p'
            aiosctl umount mnt
        """
        pid = int(sandbox.run(script, wrapper="", prepare=prepare).stdout)
        assert re.search(rf"aiosfs\[{pid}\]: .*damaged", log.recv(2000).decode())


def test_a_probe_is_confined_too(lab):
    trace = lab.new_path("trace")
    unchecked = f"ASAN_OPTIONS={os.environ['ASAN_OPTIONS']}:detect_leaks=0"
    strace = ["strace", "-f", "-o", trace, "-e", "trace=seccomp", "-E", unchecked]
    assert "ext4" in run(*strace, AIOSCTL, "probe", lab.image()).stdout
    assert re.search(r"SECCOMP_SET_MODE_FILTER, 0, \{len.* = 0", trace.read_text())


@pytest.mark.parametrize(("kernel", "keeps_admin"), [("6.1", True), ("6.12", False)])
def test_in_the_guest(lab, guest, kernel, keeps_admin):
    tests = f"{PROJECT}/tests/system/test_confinement.py"
    chosen = "(every_escape or without_seccomp) and not uring"
    script = f"""
        mount_volume /dev/ng0n1 -o discard
        dd if=/dev/zero of="$mnt/file" bs=64k count=4 conv=fsync
        fstrim "$mnt"
        unmount_volume
        busybox ip link set lo up
        AIOSFS_BUILD=$BUILD {sys.executable} -B -m pytest -q --color=no {tests} -k "{chosen}" |
            tee report
    """
    guest.run(lab.image(), script, kernel=kernel)
    stats = guest.json("stats.json")
    assert ("cap_sys_admin" in stats["confinement"]["capabilities_kept"]) == keeps_admin
    assert stats["counters"]["device_discarded_bytes"] > 0
    assert stats["counters"]["device_retries"] == 0
    assert "4 passed, " in guest.text("report")
