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
        (1000, ""),
        (200, "--overlap"),
        (100, "--serial"),
        (200, "--data-journal"),
        (100, "--data-journal --overlap"),
        (100, "--data-journal --serial"),
        (200, "--format ext3"),
        (200, "--format inline_data"),
    ],
)
def test_every_state_after_a_cut_is_sound(states, mode):
    result = rig("--states", str(states), *mode.split())
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"{states} states sound")


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize(
    "safeguard",
    [
        *("flush", "revoke", "data-wait", "free-hold"),
        *("whole-sum", "flush-first", "relog", "data-revoke", "log-read"),
    ],
)
def test_the_rig_notices_a_missing_safeguard_and_its_seed_repeats_that(safeguard):
    found = rig("--states", "5000", "--break", safeguard)
    verdict = found.stderr.splitlines()[-1]
    assert found.returncode == BAD_STATE
    assert "bad state" in verdict

    again = rig("--states", "1", "--seed", verdict.split()[-1], "--break", safeguard)
    assert again.stderr.splitlines()[-1] == verdict
