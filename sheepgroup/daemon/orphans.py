"""In a container the daemon may be process 1, which inherits every process whose parent has ended."""

import os
import signal
from contextlib import suppress


def reap_orphans(own_child: int | None) -> None:
    """From now on collects them as they end, or each would keep a process id for ever."""

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            # Look before taking: the status of our own child is for the code that waits for it.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == own_child:
                    return
                os.waitpid(ended.si_pid, os.WNOHANG)

    signal.signal(signal.SIGCHLD, reap)
    reap()
