"""sync_files.py FOLDER: makes and syncs 20 files, and prints the number of each once it is synced.

One process, because starting one for each file leaves time for a commit in the background.
"""

import os
import sys

for number in range(1, 21):
    fd = os.open(f"{sys.argv[1]}/file{number}", os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"%d\n" % number)
    os.fsync(fd)
    os.close(fd)
    print(number)
