"""Features that only the guest's kernel has. test_features.py runs this file there."""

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
