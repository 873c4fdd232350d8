"""Runs asyncio code for blocking callers, on one event loop that the whole process shares."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Concatenate, Self

from sheepgroup.errors import TimedOut

_starting = threading.Lock()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sheepgroup-client", daemon=True).start()
    return loop


def _submit[T](coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    with _starting:
        loop = _start_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def run[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Waits for the result. An interrupt, such as Ctrl-C, cancels the coroutine."""
    future = _submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


@contextmanager
def entered[T](manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    value = run(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        if not run(manager.__aexit__(type(error), error, error.__traceback__)):
            raise
    else:
        run(manager.__aexit__(None, None, None))


class Stream[T]:
    """An iterator whose call has begun: its first item has arrived. Close it, or read it to its end."""

    def __init__(self, items: AsyncGenerator[T]) -> None:
        self._items = items
        self._reader: asyncio.Task[Any] | None = None
        self._next: concurrent.futures.Future[T] | None = _submit(self._read())
        if (error := self._next.exception()) and not isinstance(error, StopAsyncIteration):
            raise error

    async def _read(self) -> T:
        self._reader = asyncio.current_task()
        return await anext(self._items)

    def next(self, timeout: float | None = None) -> T:
        """The next item. After `TimedOut` the stream stays usable, and no item is lost."""
        future = self._next = self._next or _submit(self._read())
        try:
            item = future.result(timeout)
        except TimeoutError:
            raise TimedOut(f"Nothing arrived within {timeout:g} s.") from None
        except StopAsyncIteration, concurrent.futures.CancelledError:
            raise StopIteration from None
        self._next = None
        return item

    __next__ = next

    def close(self) -> None:
        run(self._close())

    async def _close(self) -> None:
        if self._reader and self._reader.cancel():
            await asyncio.wait([self._reader])
        await self._items.aclose()

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Blocking[A]:
    """A blocking wrapper of an asyncio object. Give it methods with `blocking` and `streaming`."""

    def __init__(self, inner: A) -> None:
        self.inner = inner


def blocking[A, **P, T](
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    @functools.wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(method(self.inner, *args, **kwargs))

    return call


def streaming[A, **P, T](
    method: Callable[Concatenate[A, P], AsyncGenerator[T]],
) -> Callable[Concatenate[Blocking[A], P], Stream[T]]:
    @functools.wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        return Stream(method(self.inner, *args, **kwargs))

    return call
