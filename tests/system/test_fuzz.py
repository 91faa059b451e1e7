"""Damaged volumes in memory: a short run of the fuzzer in tests/fuzz, and what it has found."""

import os
import re

import pytest

from harness import host

BASES = ["plain", "modern", "4k", "fast", "features"]
TARGETS = 11

# What the log must say, then replay's arguments.
# Patches are as tests/fuzz/patch.h says; `replay regions BASE` lists the regions.
CASES = {
    "replay_brings_a_refused_superblock": (
        "cannot handle",
        "recover",
        "plain",
        "copy:super 99 1 6",
    ),
    "an_index_names_one_leaf_over_and_over": (
        "is damaged",
        "damage",
        "4k",
        "size:/hashed 0 4 0x7fff0000",
        # The root: two levels, and every entry leads to block 2.
        "index:/hashed:0 30 1 1",
        "index:/hashed:0 34 2 507",
        "index:/hashed:0 36 4 2 506 8",
        "index:/hashed:0 40 4 1 505 8",
        # Block 2 becomes a node, and every entry leads to block 1.
        "entry:/hashed/038000000000 8 2 510 1 2",
        "entry:/hashed/038000000000 12 4 1 509 8",
        "entry:/hashed/038000000000 16 4 1 508 8",
    ),
}


def replay(*arguments):
    """Return how each trial ended, and the log. A fault fails the test."""
    limits = {"ASAN_OPTIONS": "max_allocation_size_mb=32", "UBSAN_OPTIONS": "halt_on_error=1"}
    result = host.run(host.BUILD / "tests/fuzz/replay", *arguments, env=os.environ | limits)
    return [line.split(": ")[1] for line in result.stdout.splitlines()], result.stderr


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("mode", ["damage", "recover"])
def test_every_call_succeeds_on_a_base_without_patches(base, mode):
    endings, log = replay(mode, base)
    assert log == ""
    assert {ending.split()[0] for ending in endings} == {"0"}


@pytest.mark.parametrize(
    ("mode", "patch", "complaint"),
    [
        ("damage", "super 32 4 7", "bad number of blocks per group"),
        ("damage", "group:1 8 4 0xffffff", "lies outside the volume"),
        ("damage", "inode:/file 0 2 0", "unknown file type"),
        ("damage", "extents:/six:1 20 4 block@super", "or on its metadata"),
        ("damage", "entry:/a/b 4 2 3", "bad directory entry length"),
        ("damage", "index:/deep:0 30 1 9", "htree too deep"),
        ("damage", "xattr-block:/xattrs 34 2 0xffff", "bad xattr value"),
        ("recover", "log-descriptor:0 12 4 0xffffff", "names a block outside the volume"),
        ("damage", "xattr-block:/xattrs 16 4 1", "bad checksum"),
    ],
)
def test_damage_gets_past_the_checksums_to_the_check_behind(mode, patch, complaint):
    _, log = replay(mode, "modern", patch)
    assert complaint in log


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [
        ("fast:4 16 4 block@super", "on its metadata"),
        ("fast:4 0 2 77", "an unknown kind of record"),
        ("fast:2 12 1 47", "no file can have one of the names"),
        ("fast:2 8 4 7", "no file can have one of the inode numbers"),
        ("fast:12 16 4 block@entry:/file", "blocks that are in use"),
    ],
)
def test_damaged_fast_commits_are_refused(patch, complaint):
    endings, log = replay("recover", "fast", patch)
    assert complaint in log
    assert set(endings) == {"refused"}


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [
        ("quota:3:2 0 4 900", "points outside itself"),
        ("verity-descriptor 2 1 40", "bad block or salt size"),
        ("verity-length 0 4 0xffffffff", "bad length"),
        ("size:value-inode 0 4 7", "bad xattr value"),
        ("mmp 0 4 0", "mmp block is damaged"),
    ],
)
def test_damage_to_a_features_structures_is_reported(patch, complaint):
    _, log = replay("damage", "features", patch)
    assert complaint in log


@pytest.mark.parametrize("case", CASES)
def test_damage_that_once_caused_a_fault_is_reported(case):
    complaint, *arguments = CASES[case]
    _, log = replay(*arguments)
    assert complaint in log


def test_a_short_seeded_run_of_each_target_finds_nothing(tmp_path):
    options = ("--runs", "400", "--seed", "1", "--dir", tmp_path)
    result = host.run(host.PROJECT / "tools/fuzz", *options, timeout=900)
    edges = re.findall(r"^[\w-]+: 400 runs, (\d+) edges$", result.stdout, re.MULTILINE)
    assert len(edges) == TARGETS
    # A harness whose mounts were all refused would reach a few hundred.
    assert min(map(int, edges)) > 1500
