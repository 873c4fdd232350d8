"""`serve` runs this, with the store's folder as its argument. See `startup.py`."""

import gc
import os
import signal
import sys
from pathlib import Path

gc.disable()  # Imports make no garbage to collect.
signal.signal(signal.SIGINT, signal.SIG_DFL)  # An early Ctrl-C needs no traceback.

from sheepgroup.store.main import main  # noqa: E402

# All that matters is on disk, and a thread that a failed disk holds must not keep the process alive.
os._exit(main(Path(sys.argv[1])))
