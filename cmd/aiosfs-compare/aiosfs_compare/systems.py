"""The filesystems that are compared, and mounting them."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .devices import Device, Traffic
from .shell import CompareError, Process, UnavailableError, require, run, started, uninterrupted


@dataclass(frozen=True)
class System:
    label: str
    kind: Literal["ext4", "aiosfs", "fuse2fs"]
    options: str = ""
    features: str = ""
    # In an ablation, the key of aiosctl's report that must show this step to be in use.
    evidence: str = ""
    # Its programs run under aiosfs-run.
    takes_lane: bool = False


EXT4 = System("ext4", "ext4")
FAST_COMMIT = System("ext4 fast_commit", "ext4", features="fast_commit")
AIOSFS = System("aiosfs", "aiosfs")
LANE = System("aiosfs fast lane", "aiosfs", takes_lane=True)
FUSE2FS = System("fuse2fs", "fuse2fs")

MOUNT_TYPES = {"ext4": r"ext4", "aiosfs": r"fuse(blk)?\.aiosfs", "fuse2fs": r"fuse(blk)?\.ext4"}
# aiosfs's words for a mode that the kernel or the device does not offer.
UNOFFERED = re.compile(r"leave out (transport|poll)=")


def mount_entry(root: Path) -> list[str] | None:
    """The fields of its line in /proc/self/mounts."""
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", str(root))
    lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    entries = [fields for fields in map(str.split, lines) if fields[1] == escaped]
    return entries[-1] if entries else None


def check_available(system: System, device: Device) -> None:
    if system.kind == "ext4" and device.why_no_kernel_mount:
        raise UnavailableError(device.why_no_kernel_mount)
    if system.kind == "fuse2fs":
        require("fuse2fs", "fuse2fs")
    if system.kind != "ext4" and not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise UnavailableError("/dev/fuse cannot be opened")


class Mount:
    def __init__(self, system: System, device: Device, root: Path, programs: Path) -> None:
        self.system = system
        self.device = device
        self.root = root
        self.programs = programs
        self.daemon: Process | None = None

    def start(self, stack: ExitStack, aiosfs_options: str) -> None:
        system, source = self.system, self.device.path
        if system.kind == "ext4":
            # Background zeroing of inode tables would count against the kernel.
            options = f"{'loop,' * self.device.is_image}noinit_itable,{system.options}"
            with uninterrupted():
                run("mount", "-t", "ext4", "-o", options, source, self.root)
        elif system.kind == "fuse2fs":
            extra = ["-o", system.options] if system.options else []
            self.daemon = stack.enter_context(started("fuse2fs", source, self.root, "-f", *extra))
        else:
            # /dev/fuse is what most machines have, whatever this one offers.
            options = ",".join(filter(None, ["transport=dev", aiosfs_options, system.options]))
            program = self.programs / "aiosfs"
            self.daemon = stack.enter_context(
                started(program, source, self.root, "-f", "-o", options)
            )
        self.prove()

    def prove(self) -> None:
        try:
            if self.daemon:
                self.daemon.wait_until(self.answers)
        except CompareError as error:
            if UNOFFERED.search(str(error)):
                raise UnavailableError(str(error).partition("aiosfs: ")[2]) from error
            raise
        _, _, found, shown, *_ = mount_entry(self.root) or ["nothing"] * 4
        if not re.fullmatch(MOUNT_TYPES[self.system.kind], found):
            raise CompareError(f"expected a mount of {self.system.kind}, and found {found}")
        if self.system.kind == "ext4" and self.system.options not in ("", *shown.split(",")):
            raise CompareError(f"asked for {self.system.options}, and got {shown}")
        stats = self.stats()
        if stats.get(self.system.evidence) in ("sync", False):
            found = f"{self.system.evidence}={stats[self.system.evidence]}"
            raise UnavailableError(f"aiosfs runs with {found} here, which is no change")
        for key, _, value in (word.partition("=") for word in self.system.options.split(",")):
            if key in stats and value != "auto" and str(stats[key]) != value:
                raise CompareError(f"asked for {key}={value}, and got {stats[key]}")

    def answers(self) -> bool:
        """A daemon may still give up after its mount has appeared."""
        with suppress(OSError):
            return os.statvfs(self.root).f_blocks > 0 and os.path.ismount(self.root)
        return False

    def stats(self) -> dict[str, Any]:
        if self.system.kind != "aiosfs":
            return {}
        return dict(json.loads(run(self.programs / "aiosctl", "stats", self.root, "--json")))

    def traffic(self, stats: dict[str, Any]) -> Traffic | None:
        """The kernel's own count where there is one. Passthrough and images go past it."""
        if not stats or (stats["backend"] != "nvme" and not self.device.is_image):
            return self.device.traffic()
        return Traffic(*(stats["counters"][f"device_{field}"] for field in Traffic._fields))

    def peak_memory_kib(self) -> int | None:
        if not self.daemon:
            return None
        status = Path(f"/proc/{self.daemon.child.pid}/status").read_text()
        found = re.search(r"VmHWM:\s+(\d+)", status)
        return int(found[1]) if found else None

    def release(self, *, lazily: bool) -> None:
        if os.geteuid() == 0:
            run("umount", "--no-canonicalize", *(["--lazy"] if lazily else []), self.root)
        else:
            program = shutil.which("fusermount3") or "fusermount"
            run(program, "-uz" if lazily else "-u", self.root)

    def unmount(self) -> None:
        """Return once everything is on the device."""
        self.release(lazily=False)
        if self.daemon:
            self.daemon.finish()

    def abandon(self) -> None:
        with uninterrupted():
            # First, since that frees the programs which still wait for it.
            if self.daemon:
                self.daemon.stop()
            if mount_entry(self.root):
                self.release(lazily=True)


@contextmanager
def mounted(mount: Mount, aiosfs_options: str) -> Iterator[Mount]:
    """Call unmount() to end well. Otherwise the volume is simply dropped."""
    mount.device.drop_cache()
    with ExitStack() as stack:
        try:
            mount.start(stack, aiosfs_options)
            yield mount
        finally:
            mount.abandon()
