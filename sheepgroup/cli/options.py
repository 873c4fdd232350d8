"""What commands share: the way to a node, common options, and groups that load their commands late."""

import os
import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from sheepgroup.rpc.address import DEFAULT_ADDRESS
lazy from sheepgroup.client import Client

USERS_ENVIRONMENT = dict(os.environ)
"""As it was before `main` added to it."""

_NODE = "sheepgroup.node"
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_MAX_SECONDS = 366 * _SECONDS_IN["d"]


def _remember_node(context: click.Context, _: click.Parameter, address: str | None) -> None:
    if address is not None:
        context.meta[_NODE] = address


node_option = click.option(
    "--node",
    metavar="HOST:PORT",
    expose_value=False,
    callback=_remember_node,
    help=f"The node to ask. Default: $SHEEPGROUP_NODE, or {DEFAULT_ADDRESS}.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")

PATH = click.Path(path_type=Path, readable=False)


class Seconds(click.ParamType):  # type: ignore[type-arg]
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        with suppress(ValueError):
            if 0 <= (seconds := float(value)) <= _MAX_SECONDS:
                return seconds
        raise click.BadParameter(f"{value!r} is not a number of seconds from 0 to {_MAX_SECONDS}.")


def _read_duration(text: str) -> timedelta | None:
    match = re.fullmatch(r"([0-9]{1,6})(s|m|min|h|d)", text)
    return timedelta(seconds=int(match[1]) * _SECONDS_IN[match[2][0]]) if match else None


class Duration(click.ParamType):  # type: ignore[type-arg]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> timedelta:
        return _read_duration(value) or self.fail(
            f"{value!r} is not a duration such as 30m or 90d.", param, ctx
        )


class Moment(click.ParamType):  # type: ignore[type-arg]
    """Milliseconds since 1970, from an age or from an ISO time. A time with no zone is UTC."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            age = _read_duration(value)
            moment = datetime.fromisoformat(value) if age is None else datetime.now(UTC) - age
        except ValueError, OverflowError:
            self.fail(
                f"{value!r} is neither a time such as 2027-01-02T09:00Z nor an age such as 2h.", param, ctx
            )
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def node_address() -> str | None:
    """The last --node on the command line. None leaves the choice to the client."""
    address: str | None = click.get_current_context().meta.get(_NODE)
    return address


def connect(timeout: float = 10) -> Client:
    """A client of the chosen node, which is closed when the command ends."""
    return click.get_current_context().with_resource(Client(node_address(), timeout=timeout))


class Noun(click.Group):
    """A group that takes --node. Commands named in `elsewhere`, as module:name, are imported when used."""

    def __init__(self, *args: Any, elsewhere: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._elsewhere = elsewhere or {}
        node_option(self)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *self._elsewhere]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._elsewhere:
            command: click.Command = pkgutil.resolve_name(self._elsewhere[cmd_name])
            return command
        return super().get_command(ctx, cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        words = self.list_commands(ctx)
        if args[0] not in words and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}; choose from {', '.join(words)}.")
        return super().resolve_command(ctx, args)
