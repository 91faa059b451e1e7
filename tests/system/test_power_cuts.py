"""Runs the power-cut rig in tests/power_cut, which needs root for its kernel mounts."""

import pytest

from harness import host

BAD_STATE = 1


def rig(*arguments):
    program = host.BUILD / "tests/power_cut/power_cut"
    return host.run(program, *arguments, check=False, timeout=600)


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize(
    ("states", "mode"),
    [
        (600, ""),
        (200, "--overlap"),
        (100, "--serial"),
        (200, "--data-journal"),
        (100, "--data-journal --overlap"),
        (100, "--data-journal --serial"),
        (200, "--format ext3"),
        (200, "--format inline_data"),
        (100, "--format bigalloc"),
        (100, "--format ea_inode"),
        (100, "--format quota"),
        (50, "--format casefold"),
        (50, "--format sealed"),
        (50, "--format mmp"),
        (200, "--log-device"),
        (200, "--reproducible"),
    ],
)
def test_every_state_after_a_cut_is_sound(states, mode):
    result = rig("--states", str(states), "--jobs", "2", *mode.split())
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].startswith(f"{states} states sound")


# Where to look for each safeguard's absence. A first seed only shortens the search.
SAFEGUARDS = {
    "flush": "--drive",
    "revoke": "--drive",
    "data-wait": "--drive",
    "free-hold": "--drive --seed 8",
    "whole-sum": "--drive",
    "flush-first": "--drive",
    "relog": "--drive",
    "data-revoke": "--drive",
    "log-read": "--drive",
    "orphan-sum": "--drive --seed 16",
    "ghost-hold": "--drive --seed 2",
    "wake-mark": "--drive",
    "replay-flush": "--image --seed 11",
    "stand": "--image",
    "write-through": "--image",
    "link-last": "--image --seed 5",
    "log-new-data": "--image",
    "range-flush": "--image --seed 33",
    "adopt-revokes": "--image --seed 3",
}


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_the_rig_notices_a_missing_safeguard_and_its_seed_repeats_that(safeguard):
    options = [*SAFEGUARDS[safeguard].split(), "--break", safeguard]
    found = rig(*options, "--states", "5000")
    assert found.returncode == BAD_STATE, found.stdout + found.stderr
    verdict = found.stderr.splitlines()[-1]
    assert "bad state" in verdict or "bad read" in verdict

    again = rig(*options, "--states", "1", "--seed", verdict.split()[-1])
    # Only the kernel's own writes can differ from run to run.
    if "the kernel's recovery" not in verdict + again.stderr:
        assert again.stderr.splitlines()[-1] == verdict
