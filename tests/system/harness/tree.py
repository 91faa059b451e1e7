"""Describes a tree so that two views of it can be compared. As a program, prints that as JSON."""

import errno
import hashlib
import json
import os
import stat
import sys

CHUNK = 1 << 20
ZEROS = bytes(CHUNK)
# Smaller files are read in full, so that their digest does not depend on SEEK_DATA.
SEEK_FROM_BYTES = 32 << 20


def content_digest(path):
    digest = hashlib.sha1(usedforsecurity=False)
    fd = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(fd).st_size
        offset = 0
        while offset < size:
            if size > SEEK_FROM_BYTES:
                offset = os.lseek(fd, offset, os.SEEK_DATA) // CHUNK * CHUNK
            data = os.pread(fd, CHUNK, offset)
            assert len(data) == min(CHUNK, size - offset), f"{path}: short read at {offset}"
            if not ZEROS.startswith(data):
                digest.update(b"%d:" % offset + data)
            offset += CHUNK
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    finally:
        os.close(fd)
    return f"{size}:{digest.hexdigest()}"


def describe(path):
    """Leaves out atime, which looking changes, and st_blocks, which awaits delayed allocation."""
    status = os.lstat(path)
    facts = {
        "inode": status.st_ino,
        "mode": stat.filemode(status.st_mode),
        "owner": f"{status.st_uid}:{status.st_gid}",
        "links": status.st_nlink,
        "size": status.st_size,
        "mtime": status.st_mtime_ns,
        "ctime": status.st_ctime_ns,
        "device": status.st_rdev,
        "xattrs": {
            name: os.getxattr(path, name, follow_symlinks=False).hex()
            for name in os.listxattr(path, follow_symlinks=False)
        },
    }
    if stat.S_ISREG(status.st_mode):
        try:
            facts["content"] = content_digest(path)
        except OSError as error:
            if error.errno != errno.ENOKEY:
                raise
            facts["content"] = "encrypted"
    elif stat.S_ISLNK(status.st_mode):
        facts["target"] = os.readlink(path)
    return facts


def snapshot(root):
    tree = {".": describe(root)}
    # FUSE calls its root 1, and ext4 calls it 2.
    del tree["."]["inode"]
    pending = ["."]
    while pending:
        folder = pending.pop()
        for entry in os.listdir(os.path.join(root, folder)):
            name = f"{folder}/{entry}"
            assert name not in tree, f"{name} is listed twice"
            tree[name] = describe(os.path.join(root, name))
            if tree[name]["mode"].startswith("d"):
                pending.append(name)
    return tree


def assert_same(expected, found, what, ignore=()):
    differences = [f"{name}: missing" for name in expected.keys() - found.keys()]
    differences += [f"{name}: unexpected" for name in found.keys() - expected.keys()]
    for name in expected.keys() & found.keys():
        differences += [
            f"{name}: {key} is {found[name].get(key)!r}, not {value!r}"
            for key, value in expected[name].items()
            if key not in ignore and found[name].get(key) != value
        ]
    shown = "\n".join(sorted(differences)[:20])
    assert not differences, f"{what}: {len(differences)} differences\n{shown}"


if __name__ == "__main__":
    json.dump(snapshot(sys.argv[1]), sys.stdout)
