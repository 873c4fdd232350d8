"""Reads and writes that wait, even on a non-blocking file.

Any process that shares a pipe or a terminal can make it non-blocking, at any time. Python then takes
"not now" for the end of the input, or drops the output that did not fit.
"""

import errno
import io
import os
import select
import sys
from collections.abc import Buffer
from contextlib import suppress
from typing import IO, TextIO


def descriptor_of(file: IO[bytes]) -> int | None:
    with suppress(AttributeError, OSError, ValueError):
        return file.fileno()
    return None


def _is_non_blocking(file: IO[bytes]) -> bool:
    return (descriptor := descriptor_of(file)) is not None and not os.get_blocking(descriptor)


def _wait(file: IO[bytes], event: int) -> None:
    if (descriptor := descriptor_of(file)) is None:
        raise BlockingIOError(errno.EAGAIN, "The file is not ready, and has no descriptor to wait on")
    poll = select.poll()
    poll.register(descriptor, event)
    poll.poll()


def read_some(file: IO[bytes], size: int) -> bytes:
    """Returns nothing only at the end of the file."""
    while True:
        with suppress(BlockingIOError):
            data: bytes | None = file.read(size)
            if data is not None:
                return data
        _wait(file, select.POLLIN)


def write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        try:
            written: int | None = file.write(data)
        except BlockingIOError as error:
            written = getattr(error, "characters_written", 0)
            _wait(file, select.POLLOUT)
        if written is not None:
            data = data[written:]
        elif _is_non_blocking(file):
            _wait(file, select.POLLOUT)
        elif isinstance(file, io.RawIOBase):
            raise BlockingIOError(errno.EAGAIN, "The file took nothing, and cannot be waited for")
        else:
            return  # Many objects that stand in for a file take everything and return no count.


def flush_all(file: IO[bytes]) -> None:
    while hasattr(file, "flush"):
        with suppress(BlockingIOError):
            return file.flush()
        _wait(file, select.POLLOUT)
    return None


class _WaitingOutput(io.FileIO):
    def write(self, data: Buffer, /) -> int:
        whole = rest = memoryview(data).cast("B")
        while rest:
            try:
                rest = rest[os.write(self.fileno(), rest) :]
            except BlockingIOError:
                _wait(self, select.POLLOUT)
        return len(whole)


def _waiting(stream: object) -> TextIO:
    assert isinstance(stream, io.TextIOWrapper)
    stream.flush()
    raw = _WaitingOutput(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        raw if stream.write_through else io.BufferedWriter(raw),
        stream.encoding,
        stream.errors,
        line_buffering=stream.line_buffering,
        write_through=stream.write_through,
    )


def make_output_wait() -> None:
    """For stdout and stderr. Making them blocking instead would upset whoever shares them."""
    if sys.stdout and sys.stdout is sys.__stdout__:
        sys.stdout = _waiting(sys.stdout)
    if sys.stderr and sys.stderr is sys.__stderr__:
        sys.stderr = _waiting(sys.stderr)
