"""SIGHUP: takes what can change from the configuration file, or keeps everything as it is."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from sheepgroup.daemon.requests import place
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.settings import RELOADABLE, Configuration
from sheepgroup.errors import SheepgroupError
from sheepgroup.logs import set_log_style
from sheepgroup.rpc.keys import key_path, read_keys

logger = logging.getLogger(__name__)


class Reloader:
    def __init__(
        self, runner: Runner, started_with: Configuration, read: Callable[[], Configuration]
    ) -> None:
        self.log_stylers: list[Callable[[str, str], None]] = [set_log_style]
        self._runner = runner
        self._started_with = started_with
        self._read = read
        self._placement = started_with.settings.zone, started_with.settings.weight
        self._key_file = Path(started_with.settings.key_file or key_path())
        self._keys = self._read_keys()

    async def reload(self) -> None:
        runner, old = self._runner, self._started_with
        try:
            new = self._read()
            if new.driver_name == old.driver_name:
                runner.driver.reconfigure(new.driver_options)
        except SheepgroupError as error:
            logger.error("The old settings stay in force. %s", error)
            return
        for styler in self.log_stylers:
            styler(new.settings.log_format, new.settings.log_level)
        before, after = structs.asdict(old.settings), structs.asdict(new.settings)
        fixed = [key for key in after if key not in RELOADABLE and before[key] != after[key]]
        if fixed := fixed + ["[store]"] * (new.store_options != old.store_options):
            logger.warning("These settings change only with a restart: %s.", ", ".join(fixed))
        if self._read_keys() != self._keys:
            logger.warning(
                "%s has changed, but this node accepts the keys that it started with until it is restarted.",
                self._key_file,
            )
        await self._place(new.settings.zone, new.settings.weight)
        logger.info("The configuration was reloaded.")

    def _read_keys(self) -> tuple[bytes, ...]:
        with suppress(SheepgroupError):
            if self._key_file.is_file():  # A pipe can be read only once.
                return read_keys(self._key_file)
        return ()

    async def _place(self, zone: str | None, weight: float | None) -> None:
        """Only what changed in the file is applied, so that a reload does not undo `node set`."""
        old_zone, old_weight = self._placement
        changes = None if zone == old_zone else zone, None if weight == old_weight else weight
        try:
            if changes != (None, None):
                await place(self._runner, "", *changes)
            self._placement = zone, weight
        except SheepgroupError as error:
            logger.error("The zone and the weight stay as they were. %s", error)
