"""The three programs that can recover a dirty volume."""

import re

from harness.host import run

# What e2fsck says about a volume that the kernel left in a crash. Anything else is a repair.
ROUTINE = [
    r"",
    r"Pass \w+: .*",
    r"\w+\? yes",
    r".*: (recovering journal|\*+ FILE SYSTEM WAS MODIFIED \*+|\d+/\d+ files .*)",
    r"(Clearing|Truncating) orphaned inode .*",
    r"Free (blocks|inodes) count wrong \(.*",
    r"Orphan file \(inode \d+\) block \d+ is not clean\.",
    r"Feature orphan_present is set but orphan file is clean\.",
    r"Inode \d+ extent tree .* could be (shorter|narrower)\..*",
]


def replay_with_aiosfs(lab, image):
    lab.mount(image).unmount()
    image.assert_clean()


def replay_with_kernel(lab, image):
    with lab.kernel(image):
        pass
    image.assert_clean()


def replay_with_e2fsck(_lab, image):
    result = run("e2fsck", "-fy", image, check=False)
    assert "recovering journal" in result.stdout
    repairs = [
        line for line in result.stdout.splitlines() if not re.fullmatch("|".join(ROUTINE), line)
    ]
    assert repairs == [], result.stdout
    assert result.returncode in (0, 1)
    image.assert_clean()


REPLAYERS = (replay_with_kernel, replay_with_e2fsck, replay_with_aiosfs)
