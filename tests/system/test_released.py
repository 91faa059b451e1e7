"""Volumes that a released aiosfs wrote, clean and crashed, open whole."""

import lzma
from pathlib import Path

import pytest

from harness.host import run
from harness.image import Image

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("packed", sorted(RELEASED.glob("*.img.xz")), ids=lambda path: path.stem)
@pytest.mark.parametrize("options", ["ro", "rw"])
def test_its_files_are_all_there(lab, packed, options):
    image = Image(lab.new_path("image"))
    image.path.write_bytes(lzma.decompress(packed.read_bytes()))
    mount = lab.mount(image, options)
    release = packed.name.partition("-")[0]
    run("sha256sum", "--check", "--quiet", RELEASED / f"{release}.sha256", cwd=mount.root)
    if options == "rw":
        lab.verify(mount)
