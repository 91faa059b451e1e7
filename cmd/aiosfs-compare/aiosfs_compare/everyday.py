"""Everyday work: trees of small files, many creates, and one long write."""

import os
import random
import time
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from .job import Job, Outcome, Setting, percentiles_us
from .shell import KIB, MIB, Word, run

MOST_TREE_FILES = 5000
FILES_PER_FOLDER = 16
CREATES = 50_000
# A slow peer is stopped after this many times --seconds, and judged on what it had done by then.
PATIENCE = 3
GIT = ("env", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1", "git")


def tree_files(setting: Setting) -> int:
    return min(MOST_TREE_FILES, setting.data_bytes // (128 * KIB))


def source_tree(setting: Setting) -> Path:
    """Shaped like source code: a median file of 4 KiB, a long tail, and three levels."""
    tree = setting.stock / f"tree-{tree_files(setting)}"
    if tree.exists():
        return tree
    dice = random.Random(0)
    for number in range(tree_files(setting)):
        leaf = number // FILES_PER_FOLDER
        folder = tree / f"part{leaf // FILES_PER_FOLDER}" / f"module{leaf}"
        folder.mkdir(parents=True, exist_ok=True)
        size = min(int(dice.lognormvariate(8.3, 1.3)), MIB)
        (folder / f"file{number}.c").write_text(dice.randbytes(size // 2).hex())
    return tree


def git_repository(tree: Path) -> Path:
    repository = tree.with_suffix(".git")
    if not repository.exists():
        inside = [*GIT, f"--git-dir={repository}", f"--work-tree={tree}"]
        run(*GIT, "init", "--bare", repository)
        run(*inside, "add", "--all")
        run(*inside, "-c", "user.name=aiosfs-compare", "-c", "user.email=", "commit", "-mTree")
        run(*inside, "repack", "-ad")
    return repository


class TreeJob(Job):
    """The clock runs on through the unmount, so that nothing is left in a cache."""

    is_timed_through_unmount = True

    @property
    def unit(self) -> str:
        return "files/s"

    @abstractmethod
    def command(self, tree: Path, root: Path) -> list[Word]:
        """Makes what the command needs, once, and returns it."""

    def run(self, setting: Setting) -> Outcome:
        command = self.command(source_tree(setting), setting.root)
        began = time.perf_counter()
        run(*command)
        return Outcome(tree_files(setting), time.perf_counter() - began)


class Untar(TreeJob):
    programs: ClassVar = {"tar": "tar"}

    def command(self, tree: Path, root: Path) -> list[Word]:
        archive = tree.with_suffix(".tar")
        if not archive.exists():
            run("tar", "-cf", archive, "-C", tree, ".")
        return ["tar", "-xf", archive, "-C", root]


class UntarAndRead(Untar):
    """Every file is read back as soon as all are written."""

    def command(self, tree: Path, root: Path) -> list[Word]:
        script = '"$@" && tar -c -C "$0" . | wc -c'
        return ["sh", "-c", script, root, *super().command(tree, root)]


class GitClone(TreeJob):
    programs: ClassVar = {"git": "git"}

    def command(self, tree: Path, root: Path) -> list[Word]:
        return [*GIT, "clone", "--quiet", "--no-hardlinks", git_repository(tree), root / "clone"]


class Rsync(TreeJob):
    programs: ClassVar = {"rsync": "rsync"}

    def command(self, tree: Path, root: Path) -> list[Word]:
        return ["rsync", "-a", tree, root]


class Creates(Job):
    """Empty files in one folder."""

    is_timed_through_unmount = True

    @property
    def unit(self) -> str:
        return "files/s"

    def run(self, setting: Setting) -> Outcome:
        count = min(CREATES, os.statvfs(setting.root).f_ffree // 2)
        names = [b"file-%d" % number for number in range(count)]
        latencies = []
        folder = os.open(setting.root, os.O_RDONLY)
        try:
            began = now = time.perf_counter_ns()
            deadline = began + PATIENCE * setting.seconds * 1e9
            for name in names:
                os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
                before, now = now, time.perf_counter_ns()
                latencies.append(now - before)
                if now > deadline:
                    break
        finally:
            os.close(folder)
        return Outcome(len(latencies), (now - began) / 1e9, *percentiles_us(latencies))


class StreamingWrite(Job):
    """Writes of 1 MiB to a new file, and one fsync at the end."""

    @property
    def unit(self) -> str:
        return "MiB/s"

    def run(self, setting: Setting) -> Outcome:
        chunk = os.urandom(MIB)
        latencies: list[int] = []
        with (setting.root / "stream").open("wb", buffering=0) as file:
            began = now = time.perf_counter_ns()
            deadline = began + PATIENCE * setting.seconds * 1e9
            while len(latencies) < setting.data_bytes // 2 // MIB and now < deadline:
                file.write(chunk)
                before, now = now, time.perf_counter_ns()
                latencies.append(now - before)
            os.fsync(file.fileno())
            seconds = (time.perf_counter_ns() - began) / 1e9
        return Outcome(len(latencies), seconds, *percentiles_us(latencies), least_writes=1)
