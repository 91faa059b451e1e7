"""One aiosfs mount and the process behind it."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from harness.host import AIOSCTL, AIOSFS, mounts, process_state, run, wait_until

MOUNT_TYPES = ("fuse.aiosfs", "fuseblk.aiosfs")
LIFETIME_S = 150


class Mount:
    """A mount in the foreground, its stderr kept in a log, unless `background` is set."""

    def __init__(self, source, root, options, *, background=False, wrapper=()):
        self.source = self.image = source
        self.root = root
        self.options = options
        self.background = background
        self.wrapper = wrapper
        self.log_path = root.with_suffix(".log")
        self.pid = None
        self.status = None
        self.watchdog = None

    def start(self):
        options = ["-o", self.options] if self.options else []
        command = [str(word) for word in (*self.wrapper, AIOSFS, self.source, self.root, *options)]
        self.status = None
        if self.background:
            result = run(*command, timeout=60)
            self.log_path.write_text(result.stdout + result.stderr)
            assert self.is_mounted(), "aiosfs returned before the mount existed"
            self.watch(self.stats()["pid"])
            return
        with self.log_path.open("a") as log:
            actions = [(os.POSIX_SPAWN_DUP2, log.fileno(), fd) for fd in (1, 2)]
            self.watch(
                os.posix_spawnp(
                    command[0],
                    [*command, "-f"],
                    os.environ,
                    file_actions=actions,
                    setsigdef=[signal.SIGPIPE],
                )
            )
        wait_until(lambda: self.is_mounted() or self.has_exited(), "the mount", 60)
        # The mount appears before the volume is recovered, and answers only after.
        with suppress(OSError):
            os.statvfs(self.root)
        assert self.is_mounted(), f"aiosfs exited with {self.status}: {self.log()}"

    def watch(self, pid):
        """Have another process kill a daemon that hangs: its callers cannot even take signals."""
        self.pid = pid
        # Only an aborted connection ends a daemon that waits for one of its callers' pages.
        script = f"""read -r -t {LIFETIME_S} && exit
            echo 'killed as hung' >>"$0"; kill -KILL {pid}; umount --force --no-canonicalize "$1"
        """
        self.watchdog = subprocess.Popen(
            ["bash", "-c", script, self.log_path, self.root],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def has_exited(self):
        if self.pid is not None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid == 0:
                return False
            self.pid, self.status = None, os.waitstatus_to_exitcode(status)
            self.watchdog.communicate(b"\n")
        return True

    def wait(self):
        wait_until(self.has_exited, "aiosfs to exit", 60)
        return self.status

    def is_mounted(self):
        return mounts().get(self.root, {}).get("type") in MOUNT_TYPES

    def log(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def stats(self):
        return json.loads(run(AIOSCTL, "stats", self.root, "--json").stdout)

    def counters(self):
        return self.stats()["counters"]

    def unmount(self):
        run(AIOSCTL, "umount", self.root)
        assert not self.is_mounted()
        assert self.wait() == 0, f"aiosfs exited with {self.status}: {self.log()}"
        assert "damaged" not in self.log()

    def remount(self):
        """Empty the kernel's caches and the daemon's."""
        self.unmount()
        self.start()

    def make_writable(self):
        run("mount", "-i", "-o", "remount,rw", self.root)
        run(AIOSCTL, "writable", self.root)

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        threads = os.listdir(f"/proc/{self.pid}/task")
        wait_until(lambda: all(process_state(tid) == "T" for tid in threads), "aiosfs to stop")

    @contextmanager
    def paused(self):
        try:
            self.pause()
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        """Send SIGKILL. The dead mount stays until detach(), so that writers fail on it."""
        assert not self.has_exited(), f"aiosfs had exited with {self.status}: {self.log()}"
        os.kill(self.pid, signal.SIGKILL)
        assert self.wait() == -signal.SIGKILL

    def detach(self):
        run("umount", "--lazy", "--no-canonicalize", self.root)

    def crash(self):
        self.kill()
        self.detach()

    def discard(self):
        if not self.has_exited():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.wait()
