"""An ext4 image, made and inspected by e2fsprogs."""

import re
import struct
from typing import NamedTuple

from harness.host import MIB, run
from harness.tree import content_digest


class Extent(NamedTuple):
    lblk: int
    pblk: int
    length: int
    unwritten: bool


class Image:
    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    @classmethod
    def make(cls, path, size=64 * MIB, block=4096, features=None, mke2fs=(), garbage=False):
        """With `garbage`, whatever mke2fs leaves uninitialised is not zero, as on a used drive."""
        with path.open("wb") as file:
            file.truncate(size)
            for _ in range(size // MIB if garbage else 0):
                file.write(b"\xa5" * MIB)
        options = ["-b", block, *(["-O", features] if features else []), *mke2fs]
        if garbage:
            options += ["-E", "nodiscard,lazy_itable_init=1"]
        kind = [] if "-t" in options else ["-t", "ext4"]
        run("mke2fs", "-qF", *kind, *options, path)
        return cls(path)

    def copy(self, name):
        twin = self.path.with_name(name)
        run("cp", "--sparse=always", self.path, twin)
        return Image(twin)

    def digest(self):
        return content_digest(self.path)

    def read(self, offset, length):
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def write(self, offset, data):
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def flip(self, offset):
        self.write(offset, bytes([self.read(offset, 1)[0] ^ 0x55]))

    def header(self):
        lines = run("dumpe2fs", "-h", self).stdout.splitlines()
        return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}

    def groups(self, damaged=False):
        """Return dumpe2fs's paragraph about each block group."""
        listing = run("dumpe2fs", self, check=not damaged).stdout
        return re.split(r"^(?=Group \d+:)", listing, flags=re.M)[1:]

    def bitmap_block(self, kind):
        """Where group 0 has its "Block" or its "Inode" bitmap."""
        return int(re.search(rf"{kind} bitmap at (\d+)", self.groups(damaged=True)[0])[1])

    def needs_recovery(self):
        return "needs_recovery" in self.header()["Filesystem features"]

    def debugfs(self, *requests, write=False):
        flags = ["-w"] if write else []
        result = run("debugfs", *flags, "-f", "-", self, input="\n".join(requests) + "\n")
        # debugfs exits with 0 whatever happens. Its first line is its version.
        assert not result.stderr.splitlines()[1:], result.stderr
        return result.stdout

    def inode_field(self, name, label):
        return re.search(rf"\b{label}: *(\S+)", self.debugfs(f"stat {name}"))[1]

    def inode_offset(self, name):
        place = re.search(r"block (\d+), offset (\w+)", self.debugfs(f"imap {name}"))
        return int(place[1]) * int(self.header()["Block size"]) + int(place[2], 16)

    def shorten_inode(self, name, extra_bytes, xattrs=None):
        """Lay a 256-byte inode out as old tools did. The xattrs are user.*, but for system.data."""
        room = 128 - extra_bytes - 4
        entries = values = b""
        for key, value in (xattrs or {}).items():
            values = value + bytes(-len(value) % 4) + values
            space = 7 if key == "data" else 1
            entries += struct.pack("<BBHIII", len(key), space, room - len(values), 0, len(value), 0)
            entries += key.encode() + bytes(-len(key) % 4)
        area = b"\0\0\2\xea" + entries.ljust(room - len(values), b"\0") + values if xattrs else b""
        tail = struct.pack("<H", extra_bytes).ljust(extra_bytes, b"\0") + area
        number = self.inode_field(name, "Inode")
        self.write(self.inode_offset(name) + 128, tail.ljust(128, b"\0"))
        # Without checking the checksum, which any change then sets.
        run("debugfs", "-n", "-w", "-R", f"sif <{number}> extra_isize {extra_bytes}", self)

    def extents(self, name):
        row = r"^ *(\d+)/ *\1 +\d+/ *\d+ +(\d+) - *\d+ +(\d+) - *\d+ +(\d+) *(Uninit)?"
        return [
            Extent(int(lblk), int(pblk), int(length), bool(flag))
            for _, lblk, pblk, length, flag in re.findall(row, self.debugfs(f"ex {name}"), re.M)
        ]

    def extent_depth(self, name):
        root = re.search(r"^ *0/ *(\d+)", self.debugfs(f"ex {name}"), re.M)
        return int(root[1]) if root else 0

    def htree_levels(self, name):
        """Count the levels of index blocks; 0 for a directory without an index."""
        if not int(self.inode_field(name, "Flags"), 16) & 0x1000:
            return 0
        return 1 + int(re.search(r"Indirect levels: (\d+)", self.debugfs(f"htree {name}"))[1])

    def assert_clean(self):
        """Demand what a clean unmount leaves: nothing to replay, and nothing to mend."""
        header = self.header()
        assert not re.search("needs_recovery|orphan_present", header["Filesystem features"])
        assert header["Filesystem state"] == "clean"
        assert "First orphan inode" not in header
        # e2fsck exits with 0 over wrong free counts, so look for any question too.
        report = run("e2fsck", "-fn", self).stdout
        assert not re.search(r"(?<!Optimize)\? no", report), report
