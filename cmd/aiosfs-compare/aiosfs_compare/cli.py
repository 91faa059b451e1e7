"""Runs the plan, and writes the report."""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path

from . import devices
from .arguments import Plan, list_workloads, make_plan, parse_arguments
from .bench import Bench, busy_cpus
from .catalogue import DEVICES, Workload
from .chart import ratio_chart
from .job import Setting
from .machine import cpus_held_awake, enter_own_mount_namespace
from .page import as_html
from .progress import Progress
from .results import Omission, Report, summarise
from .shell import MIB, CompareError, UnavailableError, catch_signals, require, run
from .table import as_text

EXIT_FAILED, EXIT_INTERRUPTED = 1, 130
# Chance alone often wins three rounds out of three, so a verdict takes more.
ROUNDS, ABLATION_ROUNDS = 3, 7


def find_in(text: str, pattern: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else "unknown"


def new_report(arguments: argparse.Namespace, programs: Path) -> Report:
    versions = {}
    for program, flag in ((programs / "aiosfs", "-V"), ("mke2fs", "-V"), ("fio", "-v")):
        if shutil.which(program):
            name = Path(program).name.replace("mke2fs", "e2fsprogs")
            versions[name] = find_in(run(program, flag), r"(\d+\.[\d.]+)")
    return Report(
        command=shlex.join(["aiosfs-compare", *sys.argv[1:]]),
        date=time.strftime("%Y-%m-%d"),
        kernel=os.uname().release,
        cpus=len(os.sched_getaffinity(0)),
        cpu_model=find_in(Path("/proc/cpuinfo").read_text(), r"model name\s*: (.*)"),
        memory_mib=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB,
        versions=versions,
        rounds=arguments.rounds or ROUNDS,
        seconds=arguments.seconds,
        busy_cpus=busy_cpus(),
    )


class Comparison:
    def __init__(self, arguments: argparse.Namespace, programs: Path, plan: Plan) -> None:
        self.arguments = arguments
        self.programs = programs
        self.plan = plan
        self.report = new_report(arguments, programs)
        self.progress = Progress(sum(map(self.steps, plan.values())))

    def rounds(self, workload: Workload) -> int:
        return self.arguments.rounds or (ABLATION_ROUNDS if workload.is_ablation else ROUNDS)

    def steps(self, workloads: list[Workload]) -> int:
        return sum(len(each.systems) * (self.rounds(each) + 1) for each in workloads)

    def open_device(self, name: str) -> AbstractContextManager[devices.Device]:
        arguments = self.arguments
        if name in DEVICES:
            folder = arguments.scratch or Path("/var/tmp")
            return devices.scratch_device(name, folder, arguments.size)
        path = devices.check_real_device(Path(name), arguments.erase)
        return devices.real_device(path, arguments.size)

    def try_workload(self, bench: Bench, workload: Workload) -> None:
        trial = bench.try_workload(workload, self.rounds(workload), self.progress.step)
        if trial.samples:
            self.report.results.append(summarise(workload, bench.device, trial.samples))
        for system, error in trial.problems.items():
            # A peer that fails is only missing; aiosfs failing is a failure of ours.
            is_failure = system.kind == "aiosfs" and not isinstance(error, UnavailableError)
            self.report.leave_out(Omission(system.label, str(error), is_failure), workload.name)

    def run_on(self, name: str, folder: Path) -> None:
        with self.open_device(name) as device:
            self.report.devices[device.name] = device.description
            self.report.emulated |= device.is_emulated
            seconds, project = self.arguments.seconds, self.arguments.project
            setting = Setting(folder / "mnt", folder, seconds, device.volume_bytes, project=project)
            bench = Bench(device, setting, self.programs, ",".join(self.arguments.options))
            for workload in self.plan[name]:
                self.try_workload(bench, workload)

    def run(self) -> None:
        cpus = nullcontext("--idle") if self.arguments.idle else cpus_held_awake()
        with cpus as obstacle, devices.scratch_folder() as folder:
            self.report.cpus_awake, self.report.why_cpus_idle = obstacle is None, obstacle
            (folder / "mnt").mkdir()
            for name, workloads in self.plan.items():
                try:
                    self.run_on(name, folder)
                except UnavailableError as error:
                    self.progress.skip(self.steps(workloads))
                    for workload in workloads:
                        self.report.leave_out(Omission(name, str(error), False), workload.name)


def publish(report: Report, arguments: argparse.Namespace) -> None:
    """The files come first, since the terminal may be gone."""
    if report.results:
        arguments.json.write_text(json.dumps(asdict(report), indent=1) + "\n")
        arguments.html.write_text(as_html(report), encoding="utf-8")
        if arguments.svg:
            arguments.svg.write_text(ratio_chart(report.results), encoding="utf-8")
    if report.results or report.left_out:
        print(as_text(report))
    if report.results:
        print(f"Wrote {arguments.json} and {arguments.html}")


def compare(arguments: argparse.Namespace, programs: Path) -> int:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.environ["LC_ALL"] = "C"
    require("mke2fs", "e2fsprogs")
    require(str(programs / "aiosfs"), "it beside aiosfs-compare")
    enter_own_mount_namespace()
    comparison = Comparison(arguments, programs, make_plan(arguments))
    report = comparison.report
    try:
        comparison.run()
    except KeyboardInterrupt:
        report.interrupted = True
    finally:
        comparison.progress.clear()
        publish(report, arguments)
    if report.interrupted:
        return EXIT_INTERRUPTED
    has_failed = not report.results or any(each.is_failure for each in report.left_out)
    return EXIT_FAILED if has_failed else 0


def main(programs: Path) -> int:
    """`programs` is the folder that holds aiosfs and aiosctl."""
    arguments = parse_arguments()
    if arguments.list:
        list_workloads()
        return 0
    catch_signals()
    try:
        return compare(arguments, programs)
    except (CompareError, OSError) as error:
        print(f"aiosfs-compare: {error}", file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
