"""Lets a test hold `time.monotonic` still, as a suspend does, while the boot clock goes on.

The file $SUSPEND_FILE has two numbers: when the clock stopped, and when it went on.
"""

import mmap
import os
import struct
import sys
import time

with open(os.environ["SUSPEND_FILE"], "rb") as file:
    suspend = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def monotonic(real=time.monotonic):
    now, (stopped, resumed) = real(), struct.unpack("dd", suspend)
    return now if now < stopped else stopped + max(0, now - resumed)


time.monotonic = monotonic
sys.executable = os.environ["SUSPEND_PYTHON"]
