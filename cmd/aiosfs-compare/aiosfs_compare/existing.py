"""Everyday work on files that are already on the volume: searching, copying and building."""

import shutil
import sys
import sysconfig
import time
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from .everyday import GIT, git_repository, source_tree, tree_files
from .fio import write_file
from .job import Job, Outcome, Setting
from .shell import MIB, UnavailableError, Word, run

IMPORTED = "asyncio, email.mime.multipart, multiprocessing.pool, unittest.mock, xmlrpc.server"
NOT_IMPORTED = ("__pycache__", "config-*", "idlelib", "lib2to3", "site-packages", "test", "tkinter")


@dataclass(frozen=True)
class CommandJob(Job):
    """One command. A warm one is repeated for as long as a measurement lasts."""

    is_warm: bool = True

    @property
    def unit(self) -> str:
        return "files/s"

    @abstractmethod
    def command(self, setting: Setting) -> list[Word]: ...

    def operations(self, setting: Setting) -> int:
        return tree_files(setting)

    def warm_up(self, setting: Setting) -> None:
        # The first run moves access times, and the second fetches the attributes that show them.
        for _ in range(2 * self.is_warm):
            run(*self.command(setting))

    def run(self, setting: Setting) -> Outcome:
        began = time.perf_counter()
        runs = 0
        while runs == 0 or (self.is_warm and time.perf_counter() - began < setting.seconds):
            run(*self.command(setting))
            runs += 1
        return Outcome(runs * self.operations(setting), time.perf_counter() - began)


class SearchJob(CommandJob):
    @property
    def dataset(self) -> str:
        return "a source tree"

    def populate(self, setting: Setting) -> None:
        shutil.copytree(source_tree(setting), setting.root / "tree")


class Find(SearchJob):
    programs: ClassVar = {"find": "findutils"}

    def command(self, setting: Setting) -> list[Word]:
        return ["find", setting.root / "tree", "-size", "+2M"]


class Grep(SearchJob):
    programs: ClassVar = {"grep": "grep"}

    def command(self, setting: Setting) -> list[Word]:
        # No file has the word, for which grep's exit code is 1.
        return ["sh", "-c", 'grep -r needle "$0"; [ $? = 1 ]', setting.root / "tree"]


class GitStatus(CommandJob):
    programs: ClassVar = {"git": "git"}

    @property
    def dataset(self) -> str:
        return "a git checkout"

    def populate(self, setting: Setting) -> None:
        run(*GIT, "clone", "--quiet", git_repository(source_tree(setting)), setting.root / "clone")
        # git rereads the files that are as new as its index, until a later second rewrites that.
        time.sleep(1)
        run(*self.command(setting))

    def command(self, setting: Setting) -> list[Word]:
        return [*GIT, "-C", setting.root / "clone", "status", "--short"]


class PythonImport(CommandJob):
    """From a copy of this Python's own library."""

    @property
    def unit(self) -> str:
        return "runs/s"

    @property
    def dataset(self) -> str:
        return "Python's library"

    def populate(self, setting: Setting) -> None:
        library = setting.root / "python"
        ignored = shutil.ignore_patterns(*NOT_IMPORTED)
        shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=ignored)
        run(*self.command(setting))

    def operations(self, setting: Setting) -> int:
        return 1

    def command(self, setting: Setting) -> list[Word]:
        script = f"import sys; sys.path.insert(0, sys.argv[1]); import {IMPORTED}"
        return [sys.executable, "-IS", "-c", script, setting.root / "python"]


class CopyFile(Job):
    """A file that is not cached, within the mount. The clock runs on through the unmount."""

    programs: ClassVar = {"cp": "coreutils"}
    is_timed_through_unmount = True

    @property
    def unit(self) -> str:
        return "MiB/s"

    def populate(self, setting: Setting) -> None:
        write_file(setting, "original", setting.data_bytes // 2)

    def run(self, setting: Setting) -> Outcome:
        size = (setting.root / "original").stat().st_size
        began = time.perf_counter()
        run("cp", setting.root / "original", setting.root / "copy")
        return Outcome(size / MIB, time.perf_counter() - began, least_read_bytes=size)


class Build(Job):
    """A meson project, from its unpacking to its last link."""

    programs: ClassVar = {"meson": "meson", "ninja": "ninja-build", "git": "git"}

    @property
    def unit(self) -> str:
        return "builds/h"

    def run(self, setting: Setting) -> Outcome:
        if not setting.project:
            raise UnavailableError("give --project a git checkout that meson builds")
        copy = setting.root / "project"
        began = time.perf_counter()
        run(*GIT, "-c", "safe.directory=*", "clone", "--quiet", setting.project, copy)
        run("meson", "setup", "--buildtype=plain", copy / "build", copy)
        run("ninja", "-C", copy / "build")
        return Outcome(1, (time.perf_counter() - began) / 3600)
