"""The command line, and which workloads it asks for."""

import argparse
import difflib
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from .catalogue import BLOCK_DEVICES, DEVICES, SHORT_RUN, WORKLOADS, Workload
from .devices import DEFAULT_VOLUME_BYTES, SMALLEST_VOLUME_BYTES
from .shell import GIB, MIB

EXIT_USAGE = 2
DESCRIPTION = """\
Measures aiosfs, kernel ext4 and fuse2fs in turns on the same device, and prints a table of ratios.
With no arguments it makes scratch devices of its own, and takes about three minutes. Without root
it can compare only with fuse2fs."""

Plan = dict[str, list[Workload]]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.prog}: {message}; see {self.prog} --help\n")


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+)([MG])", text.upper())
    value = int(found[1]) * (MIB if found[2] == "M" else GIB) if found else 0
    if value < SMALLEST_VOLUME_BYTES:
        raise argparse.ArgumentTypeError(
            f"give a size like 2G, from {SMALLEST_VOLUME_BYTES >> 20}M"
        )
    return value


def make_parser() -> Parser:
    parser = Parser("aiosfs-compare", description=DESCRIPTION, allow_abbrev=False)
    choice = parser.add_argument_group("what to run").add_mutually_exclusive_group()
    choice.add_argument("--full", action="store_true", help="every workload; about an hour")
    choice.add_argument(
        "--only", metavar="NAME", action="append", help="a workload or a group; may be repeated"
    )
    choice.add_argument("--list", action="store_true", help="show the workloads and their groups")

    add = parser.add_argument_group("where").add_argument
    add("--device", help="fast, disk or image, for one scratch device; or a drive to overwrite")
    add("--erase", metavar="DEVICE", type=Path, help="the drive again, if it holds anything")
    add("--scratch", metavar="FOLDER", type=Path, help="for disk and image (default /var/tmp)")
    add("--size", type=size, default=DEFAULT_VOLUME_BYTES, help="of the volume (default 2G)")

    add = parser.add_argument_group("how").add_argument
    add("--rounds", type=int, help="that count, after a first (default 3; 7 in an ablation)")
    add("--seconds", type=float, default=0.7, help="for a timed measurement (default 0.7)")
    add("--idle", action="store_true", help="let CPUs fall idle, instead of holding them awake")
    add("--project", metavar="FOLDER", type=Path, help="a git checkout for the build workload")
    add("-o", dest="options", action="append", default=[], help="more mount options for aiosfs")

    add = parser.add_argument_group("output").add_argument
    for kind in ("json", "html"):
        default = Path(f"aiosfs-compare.{kind}")
        add(f"--{kind}", metavar="FILE", type=Path, default=default, help=f"(default {default})")
    add("--svg", metavar="FILE", type=Path, help="the chart alone")
    return parser


def check_names(parser: Parser, names: list[str]) -> None:
    known = [name for workload in WORKLOADS for name in (workload.name, workload.group)]
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {near[0]}? " if near else ""
            parser.exit(
                EXIT_USAGE, f"{parser.prog}: no workload is called {name}; {hint}see --list\n"
            )


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args()
    check_names(parser, arguments.only or [])
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 0.05 <= arguments.seconds <= 120:
        parser.error("--seconds must be from 0.05 to 120")
    if arguments.erase and arguments.device in (None, *DEVICES):
        parser.error("--erase needs --device with the same drive")
    if arguments.scratch and not os.access(arguments.scratch / ".", os.W_OK | os.X_OK):
        parser.error(f"--scratch needs a folder that can be written, not {arguments.scratch}")
    # Now, and not after an hour's work.
    outputs: list[Path | None] = [arguments.json, arguments.html, arguments.svg]
    for path in filter(None, [] if arguments.list else outputs):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            parser.error(f"cannot write {path}")
    return arguments


def make_plan(arguments: argparse.Namespace) -> Plan:
    usual = BLOCK_DEVICES if arguments.only else DEVICES
    plan: Plan = {device: [] for device in ([arguments.device] if arguments.device else usual)}
    for device, chosen in plan.items():
        for workload in WORKLOADS:
            if arguments.only:
                is_wanted = workload.name in arguments.only or workload.group in arguments.only
            elif arguments.device:
                is_wanted = arguments.full or workload.name in SHORT_RUN
            else:
                is_wanted = arguments.full or device in SHORT_RUN.get(workload.name, ())
            if is_wanted:
                chosen.append(workload)
    return plan


def list_workloads() -> None:
    rows = [("NAME", "GROUP", "WORK (* is in the short run)")]
    rows += [(w.name, w.group, w.title + " *" * (w.name in SHORT_RUN)) for w in WORKLOADS]
    sys.stdout.write("".join(f"{name:28}{group:21}{title}\n" for name, group, title in rows))
