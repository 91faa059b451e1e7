"""chattr and lsattr do on aiosfs what they do on kernel ext4."""

import errno

import pytest

from harness.calls import as_user, fails_with
from harness.host import AIOSCTL, run

ALICE = 1001
AS_ALICE = ("setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups")

# Who runs it, and chattr's arguments.
STEPS = [
    ((), "+A +d file"),
    ((), "+D file"),
    ((), "+D +T +S folder"),
    (AS_ALICE, "+d own"),
    (AS_ALICE, "+i own"),
    (AS_ALICE, "-d file"),
    ((), "+a own"),
    (AS_ALICE, "-a own"),
    ((), "+i file"),
    ((), "-d file"),
    ((), "-i -d file"),
    ((), "+F folder"),
]


def outcomes(root):
    (root / "folder").mkdir()
    for name in ("file", "own"):
        (root / name).write_bytes(b"content")
    run("chown", ALICE, root / "own")
    results = [
        run(*user, "chattr", *words.split(), cwd=root, check=False).returncode
        for user, words in STEPS
    ]
    (root / "folder/heir").touch()
    return results, listing(root)


def listing(root):
    return run("lsattr", "-d", "file", "own", "folder", "folder/heir", cwd=root).stdout


def test_chattr_agrees_with_the_kernel(lab):
    with lab.kernel(lab.image()) as root:
        expected = outcomes(root)
    assert set(expected[0]) == {0, 1}
    mount = lab.mount(lab.image(), "kernel")
    assert outcomes(mount.root) == expected
    mount.unmount()
    mount.source.assert_clean()
    with lab.kernel(mount.source, "ro") as root:
        assert listing(root) == expected[1]


@pytest.mark.parametrize("flag", ["i", "a"])
def test_a_flag_binds_from_the_moment_it_is_set_until_it_is_cleared(root, flag):
    path = root / "file"
    path.write_bytes(b"content")
    run("chattr", f"+{flag}", path)
    for change in (path.unlink, lambda: path.write_bytes(b""), lambda: path.chmod(0o600)):
        with fails_with(errno.EPERM):
            change()
    run("chattr", f"-{flag}", path)
    path.write_bytes(b"changed")
    assert path.read_bytes() == b"changed"


@pytest.mark.parametrize("command", ["stats", "umount"])
def test_aiosctl_gives_another_user_nothing(lab, command):
    mount = lab.mount(lab.image(), "kernel")
    program = lab.new_path("aiosctl")
    run("cp", AIOSCTL, program)
    result = run(*AS_ALICE, program, command, mount.root, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "not permitted" in result.stderr
    with as_user(ALICE):
        assert (mount.root / "lost+found").exists()
