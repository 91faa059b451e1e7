"""What is measured on: scratch devices of our own, or a drive that the user gives up."""

import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .shell import GIB, MIB, CompareError, UnavailableError, require, run, uninterrupted

SMALLEST_VOLUME_BYTES = 128 * MIB
DEFAULT_VOLUME_BYTES = 2 * GIB
SECTOR_BYTES = 512
BLKFLSBUF = 0x1261


class Traffic(NamedTuple):
    reads: int
    read_bytes: int
    writes: int
    written_bytes: int
    flushes: int

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True)
class Device:
    name: str
    path: Path
    description: str
    volume_bytes: int
    is_emulated: bool = False

    @property
    def is_image(self) -> bool:
        return self.path.is_file()

    @property
    def why_no_kernel_mount(self) -> str | None:
        return why_no_loop_devices() if self.is_image or os.geteuid() != 0 else None

    def format(self, features: str) -> None:
        # Discarding or zeroing would leave holes under a loop device, and flatter later writes.
        run(
            *("mke2fs", "-qF", "-t", "ext4", "-b", 4096, "-I", 256, "-i", 16384, "-m", 0),
            *("-O", features or "^fast_commit"),
            "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1,"
            f"root_owner={os.getuid()}:{os.getgid()}",
            *(self.path, f"{self.volume_bytes // MIB}M"),
        )

    def drop_cache(self) -> None:
        """fuse2fs reads through this cache, and so does everything on an image."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if self.is_image or os.geteuid() != 0:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                fcntl.ioctl(descriptor, BLKFLSBUF)
        finally:
            os.close(descriptor)

    def traffic(self) -> Traffic | None:
        if self.is_image:
            return None
        fields = [int(word) for word in (sysfs_folder(self.path) / "stat").read_text().split()]
        return Traffic(
            fields[0], fields[2] * SECTOR_BYTES, fields[4], fields[6] * SECTOR_BYTES, fields[15]
        )


def sysfs_folder(block_device: Path) -> Path:
    number = block_device.stat().st_rdev
    return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()


def why_no_loop_devices() -> str | None:
    if os.geteuid() != 0:
        return "kernel mounts and loop devices need root"
    if not Path("/dev/loop-control").exists():
        return "this machine has no loop devices"
    return None


def write_in_full(image: Path, size: int) -> None:
    free = shutil.disk_usage(image.parent).free
    if free < size + 64 * MIB:
        raise UnavailableError(
            f"{image.parents[1]} has {free // MIB} MiB free, and the device needs {size // MIB}; "
            "lower --size"
        )
    with image.open("wb") as file:
        chunk = bytes(MIB)
        for _ in range(size // MIB):
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(".aiosfs-compare", dir=parent)).resolve()
    try:
        yield folder
    finally:
        with uninterrupted():
            # This fails if a volume refused to unmount, which must not be emptied.
            with suppress(FileNotFoundError):
                (folder / "mnt").rmdir()
            shutil.rmtree(folder)


@contextmanager
def scratch_device(name: str, disk_folder: Path, size: int) -> Iterator[Device]:
    parent = Path("/dev/shm") if name == "fast" else disk_folder
    host = run("stat", "--file-system", "--format=%T", parent)
    if name != "fast" and host == "tmpfs":
        raise UnavailableError(f"{parent} is in memory; give --scratch a folder on a disk")
    with ExitStack() as stack:
        image = stack.enter_context(scratch_folder(parent)) / "image"
        write_in_full(image, size)
        place = "a file on tmpfs" if name == "fast" else "a fully written file on disk"
        if name == "image" or why_no_loop_devices():
            yield Device(name, image, f"{place}, used as an image", size)
            return
        direct = "off" if name == "fast" else "on"
        with uninterrupted():
            loop = Path(run("losetup", "--find", "--show", f"--direct-io={direct}", image))
            stack.callback(detach, loop)
        if name == "disk" and run("losetup", "--noheadings", "--output=DIO", loop) != "1":
            raise UnavailableError(f"{parent} cannot do direct I/O; give --scratch another folder")
        how = "a loop device" if name == "fast" else "a loop device with direct I/O"
        yield Device(name, loop, f"{how} over {place}, {readahead_of(loop)}", size)


def detach(loop: Path) -> None:
    with uninterrupted():
        run("losetup", "--detach", loop)


def block_sibling(node: Path) -> Path:
    """By device numbers, since a container may give a node another drive's name."""
    number = node.stat().st_rdev
    name = Path(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}").resolve().name
    if not re.fullmatch(r"ng\d+n\d+", name):
        return node
    sibling = Path("/dev", name.replace("ng", "nvme"))
    if sysfs_folder(sibling).name != sibling.name:
        raise CompareError(f"{sibling} is not the block device of {node}; name that one instead")
    return sibling


def block_device_of(path: Path) -> Path:
    """The peers cannot use an NVMe namespace's ng node, and aiosfs finds it again by itself."""
    try:
        path = path.resolve(strict=True)
        if path.is_char_device():
            path = block_sibling(path)
        is_block_device = stat.S_ISBLK(path.stat().st_mode)
    except OSError as error:
        raise CompareError(f"cannot use {path}: {error.strerror}") from error
    if not is_block_device:
        raise CompareError(f"{path} is not a block device; leave out --device to use scratch ones")
    return path


def unclaimed_size(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_EXCL)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise CompareError(f"{path} is mounted or in use; release it first") from error
        raise CompareError(f"cannot open {path}: {error.strerror}") from error
    try:
        return os.lseek(descriptor, 0, os.SEEK_END)
    finally:
        os.close(descriptor)


def disk_attribute(path: Path, name: str) -> str:
    folder = sysfs_folder(path)
    file = (folder.parent if (folder / "partition").exists() else folder) / name
    return file.read_text().strip() if file.exists() else "unknown"


def readahead_of(path: Path) -> str:
    """It decides the peers' sequential reads."""
    return f"readahead {disk_attribute(path, 'queue/read_ahead_kb')} KiB"


def wipe(path: Path) -> None:
    with uninterrupted():
        run("wipefs", "--all", "--force", path)


def check_real_device(given: Path, erase: Path | None) -> Path:
    """Return its block device, if it may be overwritten. Writes nothing."""
    require("wipefs", "util-linux")
    path = block_device_of(given)
    if erase and block_device_of(erase).stat().st_rdev != path.stat().st_rdev:
        raise CompareError(f"--erase names {erase}, but --device names {given}")
    if unclaimed_size(path) < SMALLEST_VOLUME_BYTES:
        raise CompareError(f"{path} is too small; it takes {SMALLEST_VOLUME_BYTES // MIB} MiB")
    if run("losetup", "--associated", path):
        raise CompareError(f"{path} is in use under a loop device; detach that first")
    signatures = run("wipefs", "--no-act", "--noheadings", "--output=TYPE", path).split()
    if signatures and not erase:
        raise CompareError(
            f"{given} holds {', '.join(dict.fromkeys(signatures))}; "
            f"to destroy all that is on it, add --erase {given}"
        )
    return path


@contextmanager
def real_device(path: Path, size: int) -> Iterator[Device]:
    """Takes what check_real_device() returned, and leaves it blank."""
    size = min(size, unclaimed_size(path))
    model = disk_attribute(path, "device/model")
    # "Linux" is the kernel's own NVMe target.
    is_emulated = path.name.startswith("nvme") and ("QEMU" in model or model == "Linux")
    wipe(path)
    try:
        yield Device(
            path.name,
            path,
            f"{path}, model {model}, {readahead_of(path)}",
            size // MIB * MIB,
            is_emulated,
        )
    finally:
        # Had an unmount failed, this would be a live filesystem.
        unclaimed_size(path)
        wipe(path)
