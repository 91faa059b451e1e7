"""Random work of the kinds that Linux records in fast commits."""

import os
import random

from harness.calls import KEEP_SIZE, PUNCH_HOLE, fallocate, fsync_path, opened
from harness.host import KIB, run


class FastWork:
    """Every write is synced, and names wait for the next fsync, so `finish` makes all durable."""

    def __init__(self, root, seed, *, has_extents=True, has_inline_data=False):
        self.has_inline_data = has_inline_data
        self.random = random.Random(seed)
        self.folders = [root]
        self.files = []
        self.count = 0
        self.padding = "x" * self.random.choice([0, 30, 200])
        self.steps = [self.create] * 3 + [
            *(self.append, self.scatter, self.truncate, self.punch, self.chmod),
            *(self.unlink, self.rename, self.replace, self.link),
            *(self.mkdir, self.rmdir, self.come_and_go),
        ]
        self.steps += [self.allocate] * has_extents

    def run(self, count):
        for _ in range(count):
            (self.random.choice(self.steps) if len(self.files) > 2 else self.create)()

    def finish(self):
        """Twice, since Linux may answer the first with a whole transaction."""
        self.append(100)
        self.append(100)

    def new_path(self):
        self.count += 1
        return self.random.choice(self.folders) / f"{self.count}{self.padding}"

    def any_file(self):
        return self.random.choice(self.files)

    def file_with_blocks(self):
        """Linux's fast commit lacks inline data that anything but a plain write has moved."""
        path = self.any_file()
        if self.has_inline_data and path.stat().st_blocks < 8:
            self.write(path, [0], 9000)
        return path

    def take_file(self):
        return self.files.pop(self.random.randrange(len(self.files)))

    def write(self, path, offsets, length):
        with opened(path) as fd:
            for offset in offsets:
                os.pwrite(fd, self.random.randbytes(length), offset)
            os.fsync(fd)

    def create(self):
        self.files.append(self.new_path())
        self.write(self.files[-1], [0], self.random.choice([0, 10, 100, 9000, 200 * KIB]))

    def append(self, length=None):
        path = self.any_file()
        self.write(path, [path.stat().st_size], length or self.random.choice([20, 9000]))

    def scatter(self):
        self.write(
            self.file_with_blocks(), self.random.sample(range(0, 4000 * KIB, 8 * KIB), 8), 4 * KIB
        )

    def truncate(self):
        path = self.file_with_blocks()
        os.truncate(path, self.random.choice([0, 5000, 900 * KIB]))
        # Linux falls back to a whole transaction unless the file's map is in memory.
        run("filefrag", path)
        fsync_path(path)

    def change_blocks(self, mode):
        with opened(self.file_with_blocks()) as fd:
            fallocate(
                fd, mode, self.random.randrange(200 * KIB), self.random.randrange(1, 99 * KIB)
            )
            os.fsync(fd)

    def punch(self):
        self.change_blocks(PUNCH_HOLE)

    def allocate(self):
        self.change_blocks(self.random.choice([0, KEEP_SIZE]))

    def chmod(self):
        path = self.any_file()
        os.chown(path, self.random.randrange(100_000), self.random.randrange(100_000))
        path.chmod(self.random.randrange(0o1000))

    def unlink(self):
        self.take_file().unlink()

    def rename(self):
        self.files.append(self.take_file().rename(self.new_path()))

    def replace(self):
        path, victim = self.take_file(), self.any_file()
        path.unlink() if path.samefile(victim) else path.rename(victim)

    def link(self):
        path = self.new_path()
        os.link(self.any_file(), path)
        self.files.append(path)

    def mkdir(self):
        if len(self.folders) < 6:
            self.folders.append(self.new_path())
            self.folders[-1].mkdir()

    def rmdir(self):
        for folder in self.folders[1:]:
            if not any(folder.iterdir()):
                folder.rmdir()
                self.folders.remove(folder)

    def come_and_go(self):
        """Linux leaves out the folder's creation, but not what happened in it."""
        folder = self.new_path()
        folder.mkdir()
        (folder / "kept").touch()
        (folder / "gone").touch()
        self.files.append((folder / "kept").rename(self.new_path()))
        (folder / "gone").unlink()
        folder.rmdir()
