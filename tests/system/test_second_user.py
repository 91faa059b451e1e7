"""Random users try random things, and may do just what the kernel's ext4 lets them."""

import errno
import os
import random
import struct

import pytest

from harness import calls, tree
from harness.calls import as_user, opened

STEPS = 6000
IDS = [0, 1001, 1002]
NO_ID = 0xFFFFFFFF
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHERS = 1, 2, 4, 8, 16, 32


def random_acl(dice):
    entries = [
        (OWNER, NO_ID),
        (USER, dice.choice(IDS)),
        (OWNING_GROUP, NO_ID),
        (GROUP, dice.choice(IDS)),
        (MASK, NO_ID),
        (OTHERS, NO_ID),
    ]
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", tag, dice.choice([7, 7, dice.randrange(8)]), who)
        for tag, who in entries
    )


def random_step(dice):
    """Return a description, the name acted on, and a function that takes the root."""
    a, b = ("/".join(dice.choices("abc", k=dice.choice([1, 2, 2]))) for _ in range(2))
    mode = dice.randrange(0o10000) | dice.choice([0, 0o111, 0o777, 0o777])
    # Not both -1: FUSE does not tell us of that chown.
    uid, gid = dice.sample([dice.choice(IDS), dice.choice([-1, *IDS])], 2)
    key, acl = dice.choice(["user.key", "trusted.key"]), random_acl(dice)

    def through(flags, use):
        def operation(root):
            with opened(root / a, flags, mode) as fd:
                return use(fd)

        return operation

    operations = {
        "create": through(os.O_WRONLY | os.O_CREAT | os.O_EXCL, lambda fd: None),
        "read": through(os.O_RDONLY, lambda fd: os.read(fd, 10)),
        "write": through(os.O_WRONLY, lambda fd: os.write(fd, b"data")),
        "empty": through(os.O_WRONLY | os.O_TRUNC, lambda fd: None),
        "allocate": through(os.O_WRONLY, lambda fd: calls.fallocate(fd, 0, 0, 10)),
        "truncate": lambda root: os.truncate(root / a, 2),
        "mkdir": lambda root: os.mkdir(root / a, mode),
        "rmdir": lambda root: os.rmdir(root / a),
        "unlink": lambda root: os.unlink(root / a),
        "rename": lambda root: os.rename(root / a, root / b),
        "link": lambda root: os.link(root / a, root / b),
        "list": lambda root: sorted(os.listdir(root / a)),
        "chmod": lambda root: os.chmod(root / a, mode),
        "chown": lambda root: os.chown(root / a, uid, gid),
        "touch": lambda root: os.utime(root / a),
        "backdate": lambda root: os.utime(root / a, (1, 1)),
        "setxattr": lambda root: os.setxattr(root / a, key, b"value"),
        "getxattr": lambda root: os.getxattr(root / a, key),
        "listxattr": lambda root: sorted(os.listxattr(root / a)),
        "acl": lambda root: os.setxattr(root / a, "system.posix_acl_access", acl),
        "default acl": lambda root: os.setxattr(root / a, "system.posix_acl_default", acl),
    }
    name = dice.choice(list(operations))
    return f"{name} {a} {b} mode={mode:o} owner={uid}:{gid} {key}", a, operations[name]


def outcome(operation, root):
    try:
        return operation(root)
    except OSError as error:
        return errno.errorcode[error.errno]


def access_facts(path):
    status = os.lstat(path)
    return oct(status.st_mode), status.st_uid, status.st_gid


@pytest.mark.parametrize("seed", range(4))
def test_permissions_match_the_kernels(lab, seed):
    mount = lab.mount(lab.image(), "kernel")
    dice = random.Random(seed)
    refusals = 0
    with lab.kernel(lab.image()) as oracle:
        for root in (oracle, mount.root):
            root.chmod(0o777)
        for number in range(STEPS):
            description, name, operation = random_step(dice)
            who = dice.choice(IDS), dice.choice(IDS), dice.sample(IDS, dice.randrange(2))
            results = []
            for root in (oracle, mount.root):
                before = outcome(access_facts, root / name)
                with as_user(*who):
                    result = outcome(operation, root)
                results.append((before, result, outcome(access_facts, root / name)))
            assert results[1] == results[0], f"step {number}, as {who}: {description}"
            refusals += results[0][1] in ("EACCES", "EPERM")
        unrelated = ("inode", "mtime", "ctime")
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(mount.root), "at the end", unrelated)
    assert STEPS / 50 < refusals < STEPS / 2
    lab.verify(mount)
