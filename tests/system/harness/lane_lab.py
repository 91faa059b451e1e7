"""Mounts and clients for the fast lane's tests."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from harness.host import AIOSFS_RUN, PROGRAMS, SCRIPTS
from harness.lane import FILE_BYTES, contents

CLIENT = [AIOSFS_RUN, sys.executable, SCRIPTS / "lane_client.py"]

READERS = ["lone", "threaded"]

on_each_medium = pytest.mark.parametrize("medium", ["device", "image"])


def image_with_files(lab, tags=(1, 2), block=4096, **how):
    source = lab.new_folder("files")
    for name, tag in zip("12", tags, strict=True):
        (source / name).write_bytes(contents(tag, 0, FILE_BYTES))
    return lab.image(block=block, mke2fs=["-d", source], **how)


def cold_mount(lab, medium="device", options="", *, offset=0, losetup=(), **files):
    image = image_with_files(lab, **files)
    if offset:
        image.path.write_bytes(bytes(offset) + image.path.read_bytes())
        options += f",offset={offset}"
    source = lab.loop(image, *losetup) if medium == "device" else image
    mount = lab.mount(source, f"kernel,{options}".rstrip(","))
    mount.image = image
    return mount


@contextmanager
def client(mount, *command, **how):
    """Yields once it has printed a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **{"cwd": mount.root, **pipes, **how}) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


def stalled_reader(mount, kind="lone", offset=0, launcher=(AIOSFS_RUN,)):
    return client(mount, *launcher, PROGRAMS / "stalled_reader", kind, "1", str(offset))
