"""What commands share: the way to a node, common options, and groups that load their commands late."""

import math
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sheepgroup.rpc.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from sheepgroup.client import Client

_NODE = "sheepgroup.node"
_MAX_SECONDS = 366 * 86_400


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


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(min=0, max=_MAX_SECONDS)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number of seconds.", param, ctx)
        return seconds

    def _describe_range(self) -> str:
        return "from 0 to a year"


def node_address() -> str | None:
    """The last --node on the command line. None leaves the choice to the client."""
    address: str | None = click.get_current_context().meta.get(_NODE)
    return address


def connect() -> "Client":
    """A client of the chosen node, which is closed when the command ends."""
    from sheepgroup.client import Client

    return click.get_current_context().with_resource(Client(node_address()))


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
