"""A program that keeps dirty pages in the kernel, where the daemon has not seen them."""

import subprocess
import sys
from contextlib import contextmanager

BYTE = b"M"
# Python's own mmap would keep a descriptor open.
PROGRAM = f"""
import ctypes, mmap, os, sys
size = int(sys.argv[2])
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o644)
os.ftruncate(fd, size)
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
access = mmap.PROT_READ | mmap.PROT_WRITE
pages = libc.mmap(None, ctypes.c_size_t(size), access, mmap.MAP_SHARED, fd, ctypes.c_long(0))
os.close(fd)
ctypes.memset(pages, {BYTE[0]}, size)
print("dirty", flush=True)
sys.stdin.read()
"""


@contextmanager
def dirty_mapping(path, size):
    """Fill `path` with BYTE through a mapping, whose descriptor is closed, and keep that."""
    command = [sys.executable, "-IS", "-c", PROGRAM, path, str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"dirty\n"
        yield
