"""aiosfs-compare runs, guards devices and cleans up. Nothing here judges a speed."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest

from aiosfs_compare.bench import check_evidence
from aiosfs_compare.devices import Traffic
from aiosfs_compare.everyday import git_repository
from aiosfs_compare.job import Outcome
from aiosfs_compare.results import Ratio, Sample, ratio_of, verdict_on
from aiosfs_compare.shell import CompareError
from harness.host import AIOSCTL, BUILD, MIB, NOBODY, mounts, run, wait_until

COMPARE = BUILD / "aiosfs-compare"
BRIEFLY = ("--rounds", "1", "--seconds", "0.05", "--size", "128M")
PEERS = ["ext4", "aiosfs", "fuse2fs"]


@pytest.fixture
def folder(lab, monkeypatch):
    """The current folder, and the place for the command's scratch files."""
    path = lab.new_folder("compare")
    monkeypatch.chdir(path)
    monkeypatch.setenv("TMPDIR", str(path))
    return path


def compare(*arguments, status=0, program=(COMPARE,)):
    result = run(*program, *BRIEFLY, *arguments, check=False, timeout=400)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def report_in(folder):
    return json.loads((folder / "aiosfs-compare.json").read_text())


def rows(result):
    return {row["system"]: row for row in result["rows"]}


def assert_nothing_left(folder):
    assert not list(folder.glob("*.aiosfs-compare"))
    assert not [root for root in mounts() if root.is_relative_to(folder)]
    assert str(folder) not in run("losetup", "--list").stdout


def test_table_json_and_page_agree(folder):
    result = compare("--only", "append-fsync-4k", "--scratch", folder, "--svg", "chart.svg")
    report, page = report_in(folder), (folder / "aiosfs-compare.html").read_text()
    assert [each["device"] for each in report["results"]] == ["fast", "disk"]
    assert report["left_out"] == []
    for each in report["results"]:
        found = rows(each)
        assert list(found) == ["ext4", "ext4 fast_commit", "aiosfs", "aiosfs overlap", "fuse2fs"]
        ours = found["aiosfs"]
        assert ours["ratio"]["median"] == pytest.approx(
            ours["rates"][0] / found["ext4"]["rates"][0]
        )
        assert ours["figures"]["p50_us"] <= ours["figures"]["p99_us"]
        assert ours["figures"]["flushes_per_op"] > 0.5
    for text in (result.stdout, page):
        for fact in (os.uname().release, "loop device", "back end uring", "transport dev", "CPUs"):
            assert fact in text
        assert f"{ours['ratio']['median']:.2f}" in text or ours["ratio"]["median"] < 0.1
    chart = (folder / "chart.svg").read_text()
    assert page.index(chart) < page.index(os.uname().release) < page.index("<table>")
    assert len(ElementTree.fromstring(chart).findall("{*}rect")) == 1 + 2 * 4
    assert "src=" not in page
    assert "href=" not in page
    assert_nothing_left(folder)


@pytest.mark.parametrize(
    "names",
    [
        "randread-4k-2t seqread warmread reread libaio-32 io_uring-32 overwrite-fdatasync-4k-2t",
        "everyday libaio-mixed-32 varmail-2t fsync-beside-bulk",
        "search git-status import",
        "readrandom-2t fillsync-2t",
        "oltp-insert-2t",
    ],
)
def test_each_kind_of_job_runs(folder, names):
    # MariaDB runs for a whole second, in which a quick machine fills the smallest volume.
    size = ["--size", "512M"] if "oltp" in names else []
    compare("--device", "fast", *size, *(f"--only={name}" for name in names.split()))
    report = report_in(folder)
    results = report["results"]
    assert [each for each in report["left_out"] if each["system"] in ("ext4", "aiosfs")] == []
    assert set(names.split()) <= {each[key] for each in results for key in ("workload", "group")}
    for each in results:
        for system in ("ext4", "aiosfs"):
            assert rows(each)[system]["figures"]["rate"] > 0


def test_an_image_is_compared_with_a_loop_mount_and_a_project_is_built(lab, folder):
    project = lab.new_folder("project")
    (project / "meson.build").write_text("project('tiny', 'c')\nexecutable('tiny', 'tiny.c')\n")
    (project / "tiny.c").write_text("int main(void) { return 0; }\n")
    git_repository(project).rename(project / ".git")
    names = "--only=build", "--only=grep-ro"
    result = compare("--device=image", f"--scratch={folder}", f"--project={project}", *names)
    search, build = report_in(folder)["results"]
    assert (search["device"], list(rows(search))) == ("image", PEERS)
    assert rows(search)["aiosfs"]["figures"]["requests_per_op"] < 0.1
    assert rows(build)["aiosfs"]["figures"]["requests_per_op"] > 100
    assert "requests/op" in result.stdout
    assert_nothing_left(folder)


def test_the_studies_switch_what_they_say(folder):
    result = compare("--device", "fast", "--only=ablation-read-4k", "--only=poll-read")
    ablation, polling = report_in(folder)["results"]
    # The file's end stops these reads. On a busy host, a moment is over before they take the lane.
    compare("--device", "fast", "--only=ablation-lane-4k", "--seconds=120")
    (on_the_lane,) = report_in(folder)["results"]
    first, *steps = ablation["rows"][1:]
    assert (first["setup"]["backend"], first["setup"]["poll"]) == ("sync", "off")
    assert [step["setup"]["fixed_buffers"] for step in steps] == [False] * 5 + [True] * 2
    assert ["lane_reads_per_op" in step["figures"] for step in steps] == [False] * 6 + [True]
    assert all(step["verdict"] and step["figures"]["submit_us"] > 0 for step in steps[:-1])
    assert [row["setup"] for row in on_the_lane["rows"][1:]] == [
        row["setup"] for row in (first, *steps[:-1])
    ]
    assert all(row["figures"]["lane_reads_per_op"] > 0.5 for row in on_the_lane["rows"][1:])
    assert [row["setup"]["poll"] for row in polling["rows"][1:]] == ["off", "hybrid", "sqpoll"]
    assert "Left out: aiosfs poll=iopoll" in result.stdout


def test_data_journal_is_compared_with_the_kernels(folder):
    result = compare("--device", "fast", "--only", "journal-append-fsync-4k")
    (found,) = report_in(folder)["results"]
    assert found["baseline"] == "ext4 data=journal"
    assert [row["setup"].get("data") for row in found["rows"]] == [None, "journal", "journal"]
    assert "writes/flushes/KiB" in result.stdout


def test_a_gain_within_the_noise_is_no_gain():
    def samples(*rates):
        return [Sample({"rate": rate}, {}) for rate in rates]

    assert ratio_of(samples(20, 300, 8), samples(10, 100, 2)) == Ratio(3, 2, 4)
    assert verdict_on(Ratio(1.10, 0.99, 1.2)) == "unclear: +10%"
    assert verdict_on(Ratio(1.03, 0.99, 1.2)) == "gains nothing"
    assert verdict_on(Ratio(1.01, 1.01, 1.01)) == "gains nothing"
    assert verdict_on(Ratio(1.10, 1.05, 1.2)) == "gains 10%"
    assert verdict_on(Ratio(0.80, 0.70, 0.9)) == "loses 20%"


def test_a_run_that_the_device_did_not_see_is_no_result():
    traffic = Traffic(reads=10, read_bytes=40960, writes=10, written_bytes=40960, flushes=10)
    check_evidence(Outcome(10, 1, least_read_bytes=40960, least_writes=10), traffic)
    with pytest.raises(CompareError, match="not cold"):
        check_evidence(Outcome(20, 1, least_read_bytes=81920), traffic)
    with pytest.raises(CompareError, match="not durable"):
        check_evidence(Outcome(20, 1, least_writes=20), traffic)


def test_a_failure_of_aiosfs_is_the_commands_failure(folder):
    result = compare("--device", "fast", "--only", "creates", "-o", "ro", status=1)
    assert "FAILED: aiosfs in creates" in result.stdout
    assert_nothing_left(folder)


def refusal(*arguments, status=1):
    lines = compare("--only", "seqwrite", *arguments, status=status).stderr.splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def test_a_device_is_overwritten_only_if_blank_or_named_twice(lab, folder):
    image = lab.image(128 * MIB)
    device, other = lab.loop(image), lab.loop(lab.image())
    before = image.digest()
    assert f"holds ext4; to destroy all that is on it, add --erase {device}" in refusal(
        "--device", device
    )
    assert "--erase names" in refusal("--device", device, "--erase", other)
    assert "too small" in refusal("--device", other, "--erase", other)
    assert "not a block device" in refusal("--device", image)
    assert "--erase needs" in refusal("--erase", device, status=2)
    with lab.kernel(device, "ro"):
        assert "mounted" in refusal("--device", device, "--erase", device)
    mount = lab.mount(device, "ro")
    assert "mounted" in refusal("--device", device, "--erase", device)
    mount.unmount()
    assert image.digest() == before

    compare("--only", "seqwrite", "--device", device, "--erase", device)
    # It was left blank.
    compare("--only", "seqwrite", "--device", device)
    assert list(rows(report_in(folder)["results"][0])) == PEERS


@pytest.mark.usefixtures("folder")
def test_bad_usage_is_refused_before_any_work():
    assert "did you mean untar" in refusal("--only", "untra", status=2)
    assert "cannot write" in refusal("--json", "absent/out.json", status=2)
    assert "--rounds" in refusal("--rounds", "0", status=2)


@pytest.mark.parametrize(
    ("kind", "name"), [("ext4", "varmail-2t"), ("fuseblk.aiosfs", "fillsync-1t")]
)
def test_ctrl_c_leaves_nothing_behind(folder, kind, name):
    def is_busy():
        return any(
            root.is_relative_to(folder) and entry["type"] == kind
            for root, entry in mounts(process.pid).items()
        )

    command = [COMPARE, *BRIEFLY, "--device=disk", f"--scratch={folder}", f"--only={name}"]
    with subprocess.Popen([*command, "--seconds=2"], process_group=0) as process:
        try:
            wait_until(is_busy, "a measurement", 100)
            assert not [root for root in mounts() if root.is_relative_to(folder)]
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert_nothing_left(folder)
    assert str(folder) not in run("ps", "-ewwo", "args").stdout


@pytest.mark.parametrize("flags", [(), ("--idle",)])
def test_the_report_says_truly_whether_cpus_were_held_awake(folder, flags):
    def note_descriptors_until_it_ends():
        with suppress(OSError):
            held.update(str(fd.readlink()) for fd in Path(f"/proc/{process.pid}/fd").iterdir())
        return process.poll() is not None

    held = set()
    command = [COMPARE, *BRIEFLY, "--device=fast", "--only=overwrite-fdatasync-4k", *flags]
    with subprocess.Popen(command) as process:
        wait_until(note_descriptors_until_it_ends, "the end of the run", 100)
    is_expected = not flags and os.access("/dev/cpu_dma_latency", os.W_OK)
    assert process.returncode == 0
    assert ("/dev/cpu_dma_latency" in held) == report_in(folder)["cpus_awake"] == is_expected
    assert ("CPUs held awake" in (folder / "aiosfs-compare.html").read_text()) == is_expected


def test_ctrl_c_works_while_a_daemon_hangs(folder):
    def our_mounts():
        table = mounts(process.pid)
        return [r for r in table if r.is_relative_to(folder) and "aiosfs" in table[r]["type"]]

    command = [COMPARE, *BRIEFLY, "--device=fast", "--only=append-fsync-4k", "--seconds=2"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(our_mounts, "a measurement", 100)
            stats = {"counters": {"commits": 0}}
            while stats["counters"]["commits"] < 5:
                inside = ("nsenter", "--mount", f"--target={process.pid}")
                stats = json.loads(run(*inside, AIOSCTL, "stats", *our_mounts(), "--json").stdout)
            os.kill(stats["pid"], signal.SIGSTOP)
        finally:
            process.send_signal(signal.SIGINT)
        try:
            assert process.wait(30) == 130
        except subprocess.TimeoutExpired:
            os.kill(stats["pid"], signal.SIGKILL)
            raise
    assert_nothing_left(folder)


def test_installed_and_without_root_it_compares_with_fuse2fs(folder):
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "staged")
    (program,) = folder.glob("staged/**/bin/aiosfs-compare")
    shutil.chown(folder, NOBODY)
    nodes = folder / "nodes"
    nodes.mkdir()
    # Users' machines let everyone open /dev/fuse.
    script = f"""
        mount -t tmpfs nodes {nodes} && mknod -m 666 {nodes}/fuse c 10 229 &&
        mount --bind {nodes}/fuse /dev/fuse &&
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups /usr/bin/python3 "$0" "$@"
    """
    unprivileged = ("unshare", "--mount", "sh", "-c", script, program)
    result = compare("--device", "fast", "--only", "untar", program=unprivileged)
    (untar,) = report_in(folder)["results"]
    assert (list(rows(untar)), untar["baseline"]) == (["aiosfs", "fuse2fs"], "fuse2fs")
    assert "Left out: ext4 in untar: kernel mounts and loop devices need root" in result.stdout


def test_a_missing_program_is_named(folder, monkeypatch):
    links = folder / "programs"
    links.mkdir()
    for name in ("python3", "stat", "mount", "umount", "losetup"):
        (links / name).symlink_to(shutil.which(name, path="/usr/bin:/usr/sbin"))
    monkeypatch.setenv("PATH", str(links))
    result = compare("--device", "fast", "--only", "randread-4k", "--only", "seqwrite")
    assert "fio is missing; install fio" in result.stdout
    assert "fuse2fs is missing" in result.stdout
    assert [each["workload"] for each in report_in(folder)["results"]] == ["seqwrite"]


def test_an_nvme_drive_gets_passthrough_and_emulation_gets_no_ratio(lab, guest):
    script = f"""
        compare=("$BUILD/aiosfs-compare" {" ".join(BRIEFLY)} --only seqwrite --device /dev/ng0n1)
        # As in a container that was given the drive under another's name.
        mv /dev/ng0n1 /dev/ng7n1
        compare[-1]=/dev/ng7n1
        refused renamed "${{compare[@]}}"
        mv /dev/ng7n1 /dev/ng0n1
        compare[-1]=/dev/ng0n1
        "${{compare[@]}}" --erase /dev/nvme0n1 >table
    """
    guest.run(lab.image(128 * MIB), script)
    assert "/dev/ng7n1 holds ext4" in guest.text("renamed")
    report = guest.json("aiosfs-compare.json")
    found = rows(report["results"][0])
    assert list(found) == PEERS
    assert found["aiosfs"]["setup"]["backend"] == "nvme"
    assert found["aiosfs"]["figures"]["written_bytes_per_op"] >= MIB
    assert report["emulated"] is True
    assert all(row["ratio"] is None for row in found.values())
    for name in ("table", "aiosfs-compare.html"):
        assert "EMULATED" in guest.text(name)
