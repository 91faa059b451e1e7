"""After SIGKILL under load, everyone's replay of our journal keeps what fsync promised."""

import subprocess
import sys

import pytest

from harness import tree
from harness.calls import noise
from harness.host import MIB, SCRIPTS, wait_until
from harness.replay import REPLAYERS


def kill_under_load(lab, mount, name, promises):
    """Return the last promise about each file: its length and the seed of its bytes."""
    ledger, errors = lab.new_path("ledger"), lab.new_path("errors")
    ledger.touch()
    command = [sys.executable, SCRIPTS / "crash_load.py", mount.root / name, ledger, name]
    with errors.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as load:
        try:
            wait_until(
                lambda: ledger.read_text().count("\n") >= promises or errors.read_text(),
                f"{promises} fsyncs",
                120,
            )
            assert errors.read_text() == ""
            mount.kill()
        finally:
            load.kill()
    mount.detach()
    lines = (line.split() for line in ledger.read_text().splitlines())
    return {f"{name}/{path}": (int(length), int(seed)) for path, length, seed in lines}


def assert_promises_kept(root, promised):
    for name, (length, seed) in promised.items():
        # randbytes() agrees on a common prefix only in whole words.
        whole = length + -length % 4 if "logs" in name else length
        intact = (root / name).read_bytes()[:length] == noise(whole, seed)[:length]
        assert intact, f"{name} lost some of its {length} fsynced bytes"
    for path in root.glob("*/churn/**/*"):
        if path.is_file():
            stale = path.read_bytes().translate(None, b"\x77\0")
            assert not stale[:16], f"{path} exposes bytes that were never written to it"


@pytest.mark.parametrize(
    ("block_size", "features", "options", "promises", "medium"),
    [
        (4096, "^orphan_file", "", 300, "device"),
        (1024, "orphan_file,metadata_csum_seed", "cache_size=8M", 900, "image"),
        (2048, "^orphan_file", "commit_mode=serial,writeback_cache", 500, "image"),
        (4096, "^orphan_file", "data=journal", 300, "image"),
    ],
    ids=["4k", "1k", "2k", "data-journal"],
)
def test_three_replays_agree(lab, transport, block_size, features, options, promises, medium):
    """Scenario 1."""
    # The smallest journal that mke2fs makes, so that the log wraps.
    journal = ["-J", f"size={block_size // 1024}"]
    image = lab.image(96 * MIB, block=block_size, features=features, mke2fs=journal, garbage=True)
    mount = lab.mount_on(medium, image, f"transport={transport},{options}".rstrip(","))
    promised = kill_under_load(lab, mount, "load", promises)
    assert image.needs_recovery()

    trees = {}
    for replay in REPLAYERS:
        copy = image.copy(replay.__name__)
        replay(lab, copy)
        with lab.kernel(copy, "ro") as root:
            assert_promises_kept(root, promised)
            trees[replay.__name__] = tree.snapshot(root)
    for name, found in trees.items():
        # Finishing an interrupted truncation may stamp the file.
        tree.assert_same(trees["replay_with_kernel"], found, name, ignore=("mtime", "ctime"))


def test_one_crash_after_another(lab):
    image = lab.image(96 * MIB, block=1024, mke2fs=["-J", "size=1"], garbage=True)
    promised = {}
    for number, promises in enumerate([20, 250, 5, 120, 60, 180]):
        mount = lab.mount(image)
        assert_promises_kept(mount.root, promised)
        promised |= kill_under_load(lab, mount, f"load{number}", promises)
    mount = lab.mount(image)
    assert_promises_kept(mount.root, promised)
    lab.verify(mount)
