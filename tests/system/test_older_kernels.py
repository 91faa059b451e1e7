"""In the guest: the kernel's caches stay right on the kernels that Debian 12 has."""

import sys

import pytest

from harness.host import PROJECT

CASES = {
    "test_write_only.py": "cached_and_mapped or both_stay or written_whole or privileges",
    "test_listing_cache.py": "moved or stale or 126",
    "test_copy.py": "beside or mapped_stores",
    "test_unseen_opens.py": "before_the_remount",
}


@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_the_kernels_caches(lab, guest, kernel):
    files = " ".join(f"{PROJECT}/tests/system/{name}" for name in CASES)
    chosen = f"({' or '.join(CASES.values())}) and device"
    command = f'{sys.executable} -B -m pytest -q --color=no {files} -k "{chosen}"'
    script = f"AIOSFS_BUILD=$BUILD {command} | tee report"
    guest.run(lab.image(), script, kernel=kernel)
    assert "14 passed, " in guest.text("report")
