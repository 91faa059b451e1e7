"""An image keeps every operation that has returned, though its container ends at once."""

import itertools
import os
import shutil

import pytest

from harness import tree
from harness.calls import noise
from harness.host import AIOSFS, MIB, WITHOUT_IO_URING, run
from harness.replay import replay_with_aiosfs, replay_with_kernel

BUSY_WRITER = "while :; do head -c 300000 $IN/large >busy/$N; echo $N >>busy/log; rm busy/$N; done"
BUSY = (
    f"mkdir busy; for N in 1 2; do ({BUSY_WRITER}) 2>/dev/null & (while :; do :; done) & done; "
    "until [ -s busy/log ]; do sleep 0.01; done"
)
SCRIPTS = {
    "small file": "echo hi >f",
    "sync": "echo hi >f; sync -f .",
    "unmount": 'echo hi >f; cd /; [ -z "$M" ] || fusermount3 -u $M',
    "large file": "cp $IN/large .",
    "open file": "exec 3>f; echo one >&3; echo two >&3",
    "overwrite": "cp $IN/large f; sync f; echo new | dd of=f bs=1 seek=9000 conv=notrunc",
    "tree": "cp -r $IN/tree .",
    "chmod": "cp -r $IN/tree .; chmod 600 tree/0/0",
    "rename": "echo old >f; sync f; echo new >g; mv g f",
    "unlink": "cp -r $IN/tree .; sync tree; rm -r tree/1 tree/0/0",
    "truncate": "cp $IN/large f; truncate -s 5000 f; truncate -s 9000 f",
    "unlinked file held open": "cp $IN/large held; exec 3>>held; rm held; echo x >&3; echo hi >f",
    "beside busy programs": f"{BUSY}; cp -r $IN/tree .; echo hi >f; mv f g",
}
VOLUMES = {
    "ext4": {},
    "ext3": {"block": 1024, "mke2fs": ["-t", "ext3"]},
    "ext2": {"block": 1024, "mke2fs": ["-t", "ext2"]},
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "large").write_bytes(noise(9 * MIB + 11))
    for outer, inner in itertools.product(range(3), range(20)):
        path = folder / f"tree/{outer}/{inner}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise(inner * 1500, outer))
    return folder


def run_in_container(inputs, script, mount_point="", wrapper=()):
    """When the shell ends, the kernel kills all else in its namespace."""
    container = [*wrapper, "unshare", "--mount", "--pid", "--fork", "--mount-proc"]
    run(*container, "sh", "-ec", script, env={**os.environ, "IN": inputs, "M": mount_point})


def outcome(root):
    return {
        name: (facts["mode"], facts.get("content"))
        for name, facts in tree.snapshot(root).items()
        if not name.startswith(("./busy", "./lost+found"))
    }


def repair_with_e2fsck(_lab, image):
    assert run("e2fsck", "-fy", image, check=False).returncode in (0, 1)


def replay_with_e2fsck(_lab, image):
    """It may replay the journal, and then finds nothing to mend but the summary counts."""
    assert run("e2fsck", "-y", "-E", "journal_only", image, check=False).returncode in (0, 1)
    run("e2fsck", "-fn", image)


def assert_kept(lab, rounds, inputs, script, volume, wrapper=()):
    plain = lab.new_folder("plain")
    run_in_container(inputs, f"cd {plain}; {script}")
    expected = outcome(plain)
    blank = lab.image(**VOLUMES[volume])
    mount_point = lab.new_folder()
    recoverers = (replay_with_kernel, replay_with_e2fsck, replay_with_aiosfs)
    if volume == "ext2":
        recoverers = (repair_with_e2fsck,)
    for recover in itertools.islice(itertools.cycle(recoverers), rounds):
        image = blank.copy("killed")
        run_in_container(inputs, f"{AIOSFS} {image} $M; cd $M; {script}", mount_point, wrapper)
        recover(lab, image)
        with lab.kernel(image, "ro") as root:
            assert outcome(root) == expected, recover.__name__
        image.path.unlink()
    shutil.rmtree(plain)


@pytest.fixture
def rounds(request):
    return request.config.getoption("--kill-rounds")


@pytest.mark.parametrize("name", SCRIPTS)
def test_ext4(lab, rounds, inputs, name):
    assert_kept(lab, rounds, inputs, SCRIPTS[name], "ext4")


@pytest.mark.parametrize("name", ["large file", "unlink", "beside busy programs"])
def test_ext3(lab, rounds, inputs, name):
    assert_kept(lab, rounds, inputs, SCRIPTS[name], "ext3")


@pytest.mark.parametrize("name", ["large file", "rename", "unlinked file held open", "unlink"])
def test_without_a_journal(lab, rounds, inputs, name):
    assert_kept(lab, rounds, inputs, SCRIPTS[name], "ext2")


def test_where_io_uring_is_forbidden(lab, rounds, inputs):
    script = f"{SCRIPTS['large file']}; {SCRIPTS['tree']}"
    assert_kept(lab, rounds, inputs, script, "ext4", [WITHOUT_IO_URING])
