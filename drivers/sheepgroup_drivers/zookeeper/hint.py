"""Writes the hint in a task of its own, so that it never delays messages or lease renewals."""

from collections.abc import Callable
from typing import NoReturn

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.zookeeper.session import Wakeup
from sheepgroup_drivers.zookeeper.tree import Tree


class HintWriter:
    def __init__(self, tree: Tree, member: Incarnation, hint: bytes, on_written: Callable[[], None]) -> None:
        self._tree, self._member, self._on_written = tree, member, on_written
        self.latest = self._written = hint
        self._wakeup = Wakeup()

    @property
    def flushed(self) -> bool:
        return self.latest == self._written

    def write_soon(self, hint: bytes) -> None:
        self.latest = hint
        self._wakeup.set()

    async def run(self) -> NoReturn:
        while True:
            await self._wakeup.wait()
            hint = self.latest
            await self._tree.put_hint(self._member, hint)
            self._written = hint
            self._on_written()
