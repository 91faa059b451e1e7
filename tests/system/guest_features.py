"""Features that only the guest's kernel has. test_features.py runs this file there."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import struct

import pytest

from harness import calls, samples
from harness.calls import assert_holds, fails_with, noise, opened, outcome
from harness.host import KIB, MIB, run

ENABLE_VERITY = 0x40806685
Q_GETQUOTA, Q_SETQUOTA, QIF_LIMITS = 0x800007, 0x800008, 5
USERS, GROUPS, PROJECTS = range(3)
INVALID = os.fsdecode(b"\xff")
SPELLINGS = ["straße", "STRASSE", "é", "e\N{COMBINING ACUTE ACCENT}", "É", "a", "A", INVALID]


def folded_step(dice):
    """Return a description, and a function that takes the folder to act on."""
    a, b = ("/".join(dice.choices(SPELLINGS, k=dice.choice([1, 1, 2]))) for _ in "ab")
    flag = dice.choice([0, 0, calls.NOREPLACE, calls.EXCHANGE])
    operations = {
        "mkdir": lambda root: os.mkdir(root / a),
        "mknod": lambda root: os.mknod(root / a),
        "rmdir": lambda root: os.rmdir(root / a),
        "unlink": lambda root: os.unlink(root / a),
        "link": lambda root: os.link(root / a, root / b),
        "rename": lambda root: calls.rename(root / a, root / b, flag),
        "links": lambda root: os.lstat(root / a).st_nlink,
        # Linux may store the spelling that it has cached, and not the one that was given.
        "count": lambda root: len(os.listdir(root / a)),
    }
    name = dice.choice(list(operations))
    # With two faults in one call, which of them is reported depends on the kernel's path walk.
    if name in ("link", "rename") and INVALID in a + b:
        name = "mknod"
    return f"{name} {a!r} {b!r} flag={flag}", operations[name]


def make_folded(root):
    (root / "folded").mkdir()
    run("chattr", "+F", root / "folded")
    return root / "folded"


@pytest.mark.parametrize("encoding", ["encoding=utf8", "encoding=utf8,encoding_flags=strict"])
def test_casefold(lab, encoding):
    image = lab.image(8 * MIB, block=1024, features="casefold", mke2fs=["-E", encoding])
    with lab.kernel(image.copy("twin")) as oracle:
        mount = lab.mount(image)
        ours, theirs, dice = make_folded(mount.root), make_folded(oracle), random.Random(encoding)
        for number in range(500):
            description, operation = folded_step(dice)
            expected = outcome(operation, theirs)
            assert outcome(operation, ours) == expected, f"step {number}: {description}"
    names = [f"Ünï-{number}-ß".ljust(60, "x") for number in range(120)]
    samples.create_all(ours / "many", names[:60])
    mount.unmount()
    with lab.kernel(image) as root:
        assert all((root / "folded/MANY" / name.upper()).exists() for name in names[:60])
        samples.create_all(root / "folded/many", names[60:])
    mount.start()
    for name in names:
        (ours / "Many" / name.upper()).unlink()
    lab.verify(mount)


def protect(path, size, algorithm=1, unit=4096, salt=b""):
    path.write_bytes(noise(size))
    with mmap.mmap(-1, 4096) as memory, opened(path, os.O_RDONLY) as fd:
        memory.write(salt)
        address = calls.address_of(memory)
        request = struct.pack("<IIIIQ", 1, algorithm, unit, len(salt), address).ljust(128, b"\0")
        fcntl.ioctl(fd, ENABLE_VERITY, request)


def verity_outcomes(root):
    steps = [
        lambda: os.close(os.open(root / "sound", os.O_WRONLY)),
        lambda: os.truncate(root / "sound", 1),
        lambda: os.chmod(root / "sound", 0o600),
        lambda: os.link(root / "sound", root / "link"),
        lambda: run("lsattr", root / "link").stdout.split()[0],
        lambda: (root / "new").write_bytes(b"new"),
        lambda: os.unlink(root / "doomed"),
    ]
    for name in ("data", "tree", "descriptor", "hole"):
        steps.append(lambda name=name: len((root / name).read_bytes()))
    steps.append(lambda: run("cp", root / "hole", root / "copy", check=False).returncode)
    return [outcome(step) for step in steps]


def test_verity(lab):
    image = lab.image(16 * MIB, features="verity")
    forms = [
        (0,),
        (1,),
        (4096,),
        (4097, 1, 4096, b"salt"),
        (600 * KIB + 1,),
        (300_000, 2, 1024, b"s"),
    ]
    with lab.kernel(image) as root:
        for number, form in enumerate(forms):
            protect(root / str(number), *form)
        for name in ("sound", "doomed", "data", "tree", "descriptor", "hole"):
            protect(root / name, 40 * KIB)
    image.flip(image.extents("data")[0].pblk * 4096 + 30_000)
    image.flip(image.extents("tree")[1].pblk * 4096 + 4000)
    image.flip((image.extents("descriptor")[1].pblk + 1) * 4096 + 20)
    image.debugfs("punch hole 3 4", write=True)
    with lab.kernel(image.copy("twin")) as root:
        expected = verity_outcomes(root)
    assert expected.count("EIO") == 4

    mount = lab.mount(image, "ro")
    with fails_with(errno.EIO), opened(mount.root / "data", os.O_RDONLY | os.O_DIRECT) as fd:
        calls.read_aligned(fd, 40 * KIB, 0)
    mount.make_writable()
    assert verity_outcomes(mount.root) == expected
    for number, form in enumerate(forms):
        assert_holds(mount.root / str(number), noise(form[0]))
    for name in ("data", "tree", "descriptor", "hole"):
        (mount.root / name).unlink()
    assert "fails its verity check" in mount.log()
    lab.verify(mount)


def quotactl(device, command, kind, number, *limits):
    """Return the bytes and the inodes in use. The limits are hard and soft KiB, and hard inodes."""
    hard, soft, inodes = limits or (0, 0, 0)
    record = ctypes.create_string_buffer(
        struct.pack("8QI", hard, soft, 0, inodes, *[0] * 4, QIF_LIMITS), 72
    )
    code = ctypes.c_uint(command << 8 | kind)
    calls.checked(calls.libc.quotactl(code, os.fsencode(device), number, record))
    fields = struct.unpack_from("8Q", record)
    return fields[2], fields[5]


def quota_outcomes(root):
    def write_until_refused(name):
        with opened(root / name) as fd, fails_with(errno.EDQUOT):
            for _ in range(1000):
                os.write(fd, bytes(4096))
        return (root / name).stat().st_size

    def create_until_refused():
        with fails_with(errno.EDQUOT):
            for number in range(100):
                os.mknod(root / f"empty{number}")
        return number

    root.chmod(0o777)
    (root / "tree").mkdir()
    (root / "tree").chmod(0o777)
    run("chattr", "-p", 9, "+P", root / "tree")
    with calls.as_user(7):
        found = [write_until_refused("by user"), outcome(os.mkdir, root / "folder")]
        found.append(create_until_refused())
    with calls.as_user(100, 8):
        found.append(write_until_refused("by group"))
    with calls.as_user(101):
        found.append(write_until_refused("tree/by project"))
    found.append(outcome(os.rename, root / "by user", root / "tree/moved"))
    found.append(outcome(os.link, root / "by user", root / "tree/moved"))
    found.append(run("lsattr", "-p", root / "tree/by project").stdout.split()[:2])
    os.chown(root / "by group", 7, 7)
    os.sync()
    return found


def test_quota(lab):
    ids = [(USERS, 7), (GROUPS, 8), (PROJECTS, 9), (USERS, 0), (GROUPS, 7), (USERS, 101)]
    options = "usrquota,grpquota,prjquota"
    image = lab.image(16 * MIB, features="quota,project")
    device = lab.loop(image)
    with lab.kernel(device):
        quotactl(device, Q_SETQUOTA, USERS, 7, 100, 40, 5)
        quotactl(device, Q_SETQUOTA, GROUPS, 8, 60, 0, 0)
        quotactl(device, Q_SETQUOTA, PROJECTS, 9, 200, 0, 0)
    twin = lab.loop(image.copy("twin"))
    with lab.kernel(twin, options) as root:
        expected = quota_outcomes(root)
        usage = [quotactl(twin, Q_GETQUOTA, *each) for each in ids]
    mount = lab.mount(device, f"kernel,{options}")
    assert quota_outcomes(mount.root) == expected
    mount.unmount()
    image.assert_clean()

    # Each adds ids to a tree that the other has grown, and Linux frees some of its blocks.
    with lab.kernel(device, options) as root:
        assert [quotactl(device, Q_GETQUOTA, *each) for each in ids] == usage
        for number in range(40):
            os.chown(root / "by user", 1000 + 300 * number, 1000)
            os.mknod(root / str(number))
            os.chown(root / str(number), 2**31 + number, number)
    mount.start()
    for number in range(40):
        os.chown(mount.root / str(number), 70_000 * number, 2000 + number)
    mount.unmount()
    with lab.kernel(device) as root:
        assert quotactl(device, Q_GETQUOTA, GROUPS, 2039) == (0, 1)
        run("find", root, "-mindepth", 1, "-name", "[0-9]*", "-delete")
    image.assert_clean()


def test_fast_commits_under_quota_and_casefold(lab):
    image = lab.image(32 * MIB, features="fast_commit,quota,project,casefold")
    with lab.kernel(image, "commit=600") as root:
        folded = make_folded(root)
        folded.chmod(0o777)
        (folded / "Old").write_bytes(noise(9000))
        calls.fsync_path(folded / "Old")
        for user in (7, 8):
            with calls.as_user(user):
                (folded / f"Näme{user}").write_bytes(noise(20_000))
                calls.fsync_path(folded / f"Näme{user}")
        (folded / "OLD").unlink()
        os.truncate(folded / "näme7", 5000)
        calls.fsync_path(folded / "näme7")
        dirty = image.copy("dirty")
    mount = lab.mount(dirty)
    assert mount.counters()["replayed_fast_commits"] > 0
    assert sorted(os.listdir(mount.root / "folded")) == ["Näme7", "Näme8"]
    assert_holds(mount.root / "folded/NÄME7", noise(20_000)[:5000])
    lab.verify(mount)
