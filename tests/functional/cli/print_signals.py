"""Reads a line, and then prints each signal that it gets, until SIGTERM."""

import signal

SIGNALS = {signal.SIGINT, signal.SIGTERM}

signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
print("read", input(), flush=True)
while True:
    number = signal.sigwait(SIGNALS)
    print(number.name, flush=True)
    if number == signal.SIGTERM:
        break
