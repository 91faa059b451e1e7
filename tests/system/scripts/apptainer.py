"""Calls fuse2fs as Apptainer does: apptainer.py user|setuid IMAGE FOLDER OFFSET COMMAND."""

import ctypes
import fcntl
import os
import struct
import subprocess
import sys
import time

mode, image, folder, offset, command = sys.argv[1:]
libc = ctypes.CDLL(None, use_errno=True)
NOBODY, MS_NOSUID_NODEV = 65534, 6

descriptors = [os.open(image, os.O_RDWR)]
assert descriptors == [3]
fcntl.fcntl(3, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, int(offset), 0, 0))
target, user = folder, {}
if mode == "setuid":
    descriptors.append(os.open("/dev/fuse", os.O_RDWR))
    data = f"fd=4,rootmode=40000,user_id={NOBODY},group_id={NOBODY},allow_other"
    assert libc.mount(b"image", folder.encode(), b"fuse", MS_NOSUID_NODEV, data.encode()) == 0
    target, user = "/dev/fd/4", {"user": NOBODY, "group": NOBODY, "extra_groups": []}

environment = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
environment["ASAN_OPTIONS"] += ":verify_asan_link_order=0"
if int(offset):
    environment |= {
        "LD_PRELOAD": os.path.abspath("bin/liboffset_shim.so"),
        "OFFSETPRELOAD_FILE": "/proc/self/fd/3",
        "OFFSETPRELOAD_OFFSET": offset,
    }
words = ["stdbuf", "-oL", "bin/fuse2fs", "-f", "-o", "allow_other,fakeroot", "/proc/self/fd/3"]
daemon = subprocess.Popen([*words, target], env=environment, pass_fds=descriptors, **user)
for descriptor in descriptors[1:]:
    os.close(descriptor)
while not os.path.ismount(folder):
    assert daemon.poll() is None
    time.sleep(0.025)
subprocess.run(["bash", "-ec", command], check=True, **user)
assert libc.umount2(folder.encode(), 0) == 0
sys.exit(daemon.wait())
