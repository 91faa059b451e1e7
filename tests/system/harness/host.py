"""The machine that the tests run on: where things are, what it offers, and running commands."""

import functools
import os
import re
import subprocess
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[3]
SCRIPTS = PROJECT / "tests/system/scripts"
WORKLOAD = PROJECT / "tools/lib/workload"
BUILD = Path(os.environ.get("AIOSFS_BUILD", PROJECT / "build/check")).resolve()
AIOSFS = BUILD / "aiosfs"
AIOSCTL = BUILD / "aiosctl"
AIOSFS_RUN = BUILD / "aiosfs-run"
PROGRAMS = BUILD / "tests/system/programs"
OUTSIDE_PROGRAMS = PROJECT / "build/suites/bin"
FSX = OUTSIDE_PROGRAMS / "fsx"
WITHOUT_IO_URING = PROGRAMS / "without_io_uring"
IN_CI = os.environ.get("CI") == "true"
URING_SWITCH = Path("/sys/module/fuse/parameters/enable_uring")
NOBODY = 65534
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def run(*command, check=True, timeout=120, **options):
    words = [str(word) for word in command]
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run(
        words, capture_output=True, text=True, errors="replace", timeout=timeout, **options
    )
    if check and result.returncode != 0:
        raise AssertionError(
            f"{' '.join(words)} exited with {result.returncode}\n{result.stdout}{result.stderr}"
        )
    return result


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.005)


def process_fields(pid):
    """The fields of a process's or thread's stat file that follow its name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def process_state(pid):
    return process_fields(pid)[0]


def broker_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def cpu_ticks(pid):
    return sum(map(int, process_fields(pid)[11:13]))


@functools.lru_cache(maxsize=256)
def parse_mount(line):
    """Cached, since tests poll a table that hardly changes."""
    source, target, kind, options = (
        re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
        for field in line.split(" ")[:4]
    )
    return Path(target), {"type": kind, "source": source, "options": options.split(",")}


def mounts(process="self"):
    """Map each mount point to its type, source and options, without touching the mount."""
    lines = Path(f"/proc/{process}/mounts").read_text(errors="replace").splitlines()
    return dict(map(parse_mount, lines))


def why_no_mounts():
    if os.geteuid() != 0:
        return "kernel mounts and loop devices need root"
    for node in ("/dev/fuse", "/dev/loop-control"):
        try:
            os.close(os.open(node, os.O_RDWR))
        except OSError as error:
            return f"cannot open {node}: {error.strerror}"
    return None


def why_no_uring_transport():
    if not URING_SWITCH.exists():
        return "FUSE over io_uring needs Linux 6.14 or later"
    if URING_SWITCH.read_text().strip() != "Y":
        return f"{URING_SWITCH} is off; --enable-uring switches it on while the tests run"
    return None


def sanitizer_environment(report_folder):
    """Send reports to files, since a daemon in the background has no stderr.

    Beside ASan, GCC's UBSan ignores log_path. It aborts instead, and ASan reports the abort.
    """
    common = f"log_path={report_folder}/report:exitcode=86"
    return {
        "ASAN_OPTIONS": f"{common}:handle_abort=1:handle_sigill=1",
        "TSAN_OPTIONS": common,
        "UBSAN_OPTIONS": f"{common}:halt_on_error=1:abort_on_error=1:print_stacktrace=1",
    }


def kernel_mounts_large_blocks():
    return Path("/sys/fs/ext4/features/blocksize_gt_pagesize").exists()
