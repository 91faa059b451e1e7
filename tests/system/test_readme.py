"""The README's first mount, word for word."""

import re
import shutil
from pathlib import Path

from harness.host import AIOSFS, NOBODY
from harness.image import Image

README = Path(__file__).parents[2] / "README.md"
# Debian gives an ordinary user no sbin.
USERS_PATH = "/usr/bin:/bin"


def test_the_first_mount_works_for_an_ordinary_user(lab, sandbox):
    first_block = re.search(r"```sh\n(.*?)```", README.read_text(), re.DOTALL)[1]
    commands = first_block.split("\n\n")[-1]
    library = "src/lane/client/libaiosfs-lane.so"
    (sandbox.folder / "bin" / library).parent.mkdir(parents=True)
    for name in ("aiosfs-run", library):
        shutil.copy(AIOSFS.parent / name, sandbox.folder / "bin" / name)

    result = sandbox.run(f"PATH=$PWD/bin:{USERS_PATH}; mkdir home; cd home\n{commands}")
    assert "hello\n" in result.stdout
    image = Image(sandbox.folder / "home/disk.img")
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert (root / "x").stat().st_uid == NOBODY
