"""Fixtures, and the policy on tests that cannot run."""

import os
import signal
from contextlib import suppress

import pytest

pytest.register_assert_rewrite("harness")

from harness import calls, host  # noqa: E402
from harness.guest import NVME_VM, Guest  # noqa: E402
from harness.lab import Lab  # noqa: E402
from harness.sandbox import Sandbox  # noqa: E402

FAILED = pytest.StashKey[bool]()

# Every test that takes `volume` runs on each of these: block size, features, transport, medium.
VOLUMES = {
    "4k-device": (4096, "^orphan_file,^metadata_csum_seed", "dev", "device"),
    "1k": (1024, "orphan_file,metadata_csum_seed", "dev", "image"),
    "2k-uring": (2048, "orphan_file,^metadata_csum_seed", "uring", "image"),
}

# Besides those in a guest, the tests that take long. They start in this order.
SLOW = (
    "test_fuzz.py::test_a_short_seeded_run",
    "test_power_cuts.py",
    "test_compare.py",
    "test_mmp.py",
    "test_reproducible.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--enable-uring",
        action="store_true",
        help="switch the kernel's FUSE over io_uring on during the run, as CI=true does",
    )
    parser.addoption(
        "--without-io-uring", action="store_true", help="forbid it to every foreground mount"
    )
    parser.addoption(
        "--kill-rounds", type=int, default=3, help="how often test_killed.py tries each ending"
    )
    parser.addoption("--keep", action="store_true", help="keep the images of tests that fail")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_outside_files: may be skipped, even with CI=true")
    os.umask(0o022)
    os.environ["LC_ALL"] = "C"
    os.environ.pop("SOURCE_DATE_EPOCH", None)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    calls.adopt_orphans()
    # A process that inherits an ignored SIGINT would pass that on to the daemon.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_xdist_worker = hasattr(config, "workerinput")
    if is_xdist_worker and host.why_no_mounts() is None:
        calls.keep_mounts_private()
    if not is_xdist_worker and (host.IN_CI or config.getoption("--enable-uring")):
        enable_uring(config)


def pytest_collection_modifyitems(items):
    """Slow tests go first, so that no worker is left alone with one at the end."""

    def rank(item):
        ranks = (number for number, name in enumerate(SLOW) if name in item.nodeid)
        return 0 if "guest" in item.fixturenames else next(ranks, len(SLOW))

    items.sort(key=rank)


def enable_uring(config):
    # Opening /dev/fuse loads the module. If the switch stays off, the tests that need it say so.
    if host.why_no_mounts() is None:
        with suppress(OSError):
            before = host.URING_SWITCH.read_text()
            host.URING_SWITCH.write_text("Y")
            config.add_cleanup(lambda: host.URING_SWITCH.write_text(before))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and host.IN_CI and "needs_outside_files" not in item.keywords:
        report.outcome = "failed"
        report.longrepr = f"with CI=true every test must run. {report.longrepr[2]}"
    item.stash[FAILED] = item.stash.get(FAILED, False) or report.failed
    return report


def skip_if(reason):
    if reason:
        pytest.skip(reason)


@pytest.fixture
def lab(request, monkeypatch):
    assert host.AIOSFS.exists(), f"{host.AIOSFS} is missing; set AIOSFS_BUILD or run tools/check"
    skip_if(host.why_no_mounts())
    lab = Lab()
    if request.config.getoption("--without-io-uring"):
        lab.wrapper = [host.WITHOUT_IO_URING]
    for name, value in host.sanitizer_environment(lab.reports).items():
        monkeypatch.setenv(name, value)
    yield lab
    failed = request.node.stash.get(FAILED, False)
    reports = lab.close(keep=failed and request.config.getoption("--keep"))
    if reports:
        pytest.fail(reports, pytrace=False)


@pytest.fixture(params=["dev", "uring"])
def transport(request):
    skip_if(request.param == "uring" and host.why_no_uring_transport())
    return request.param


@pytest.fixture(params=VOLUMES)
def volume(request, lab):
    """A mounted volume with stale bytes in its free space, which Lab.verify() checks afterwards."""
    block, features, transport, medium = VOLUMES[request.param]
    skip_if(transport == "uring" and host.why_no_uring_transport())
    image = lab.image(48 * host.MIB, block=block, features=features, garbage=True)
    mount = lab.mount_on(medium, image, f"kernel,transport={transport}")
    yield mount
    if not request.node.stash.get(FAILED, False):
        # The verdict comes after the report that --keep goes by.
        request.node.stash[FAILED] = True
        lab.verify(mount)
        request.node.stash[FAILED] = False


@pytest.fixture(params=["image", "device"])
def medium(request):
    return request.param


@pytest.fixture
def root(volume):
    return volume.root


@pytest.fixture
def block(root):
    return os.statvfs(root).f_frsize


@pytest.fixture
def sandbox(lab):
    return Sandbox(lab)


@pytest.fixture
def stage(lab):
    """A folder with all that meson installs."""
    folder = lab.new_folder("stage")
    host.run("meson", "install", "-C", host.BUILD, "--no-rebuild", "--destdir", folder)
    return folder


@pytest.fixture
def guest(lab):
    for kernel in ("6.12", "6.1"):
        result = host.run(NVME_VM, "--kernel", kernel, "--prepare", check=False, timeout=600)
        skip_if(result.returncode != 0 and f"no guest: {result.stderr.strip()}")
    return Guest(lab)
