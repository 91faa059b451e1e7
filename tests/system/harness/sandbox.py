"""Runs a shell script in a mount namespace of its own, where an ordinary user can use FUSE."""

import os
import shutil

from harness.host import AIOSCTL, AIOSFS, NOBODY, PROGRAMS, run

AS_NOBODY = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"
# The script is the first process of a PID namespace, so nothing that it starts outlives it.
PRELUDE = """
    set -Eeuo pipefail
    trap 'echo "failed: $BASH_COMMAND" >&2' ERR
    mounted() { until grep -q " $PWD/$1 fuse" /proc/self/mounts; do sleep 0.02; done; }
    denied() { if "$@" 2>/dev/null; then echo "not denied: $*" >&2; exit 1; fi; }
    # Waits for the daemon, which holds this lock until its last write.
    released() { flock "$1" true; }
"""


def with_helpers(stage):
    """For `prepare`: lets mount(8), umount(8) and fsck(8) find what is installed in `stage`."""
    return f"""
        mount -t overlay none -o lowerdir={stage}/sbin:/sbin/ /sbin/
        mount -t overlay none -o lowerdir={stage}/usr/local/bin:/usr/local/bin /usr/local/bin
    """


class Sandbox:
    """Its folder holds the programs, since the build folder may be closed to other users."""

    def __init__(self, lab):
        self.folder = lab.new_folder("sandbox")
        for name in ("bin", "mnt", "dev"):
            (self.folder / name).mkdir()
        for program in (AIOSFS, AIOSCTL, PROGRAMS / "liboffset_shim.so"):
            shutil.copy(program, self.folder / "bin")
        (self.folder / "bin/fuse2fs").symlink_to("aiosfs")
        for path in (self.folder, self.folder / "mnt"):
            os.chown(path, NOBODY, NOBODY)

    def take(self, image, name="image"):
        """Move an image here, as the user's."""
        image.path = image.path.rename(self.folder / name)
        os.chown(image, NOBODY, NOBODY)
        return image

    def run(self, script, *, wrapper=AS_NOBODY, prepare=""):
        """`prepare` runs as root, and then `script` under `wrapper`."""
        (self.folder / "script").write_text(PRELUDE + script)
        steps = f"""{PRELUDE}
            mount -t tmpfs none dev
            mknod -m 666 dev/fuse c 10 229
            mount --bind dev/fuse /dev/fuse
            {prepare}
            {wrapper} bash script
        """
        environment = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "HOME": str(self.folder)}
        return run(
            *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *("bash", "-c", steps),
            cwd=self.folder,
            env=os.environ | environment,
        )
