"""The settings of `serve`: flags and environment over a TOML file over the defaults."""

import difflib
import ipaddress
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
lazy from importlib.metadata import entry_points

import msgspec
from msgspec import Meta, Struct

from sheepgroup.daemon import service_directory
from sheepgroup.driver import Driver, DriverSettings, find_driver
from sheepgroup.errors import InvalidInput
from sheepgroup.limits import check_name, check_weight
from sheepgroup.rpc.address import DEFAULT_ADDRESS, join_address, split_address
from sheepgroup.store.options import StoreOptions

MAX_FILE_BYTES = 1 << 20
RELOADABLE = {"zone", "weight", "log_format", "log_level"}


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    dir: str = ""
    listen: str = DEFAULT_ADDRESS
    advertise: str = ""
    driver: str = f"local:/dev/shm/sheepgroup-{os.getuid()}"
    name: str | None = None
    zone: str | None = None
    weight: float | None = None
    timeout: Annotated[float, Meta(ge=0.2, le=3600)] | None = None
    no_store: bool = False
    attach: bool = False
    store_listen: str = ""
    key_file: str = ""
    metrics: str = ""
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    driver_name: str
    driver_type: type[Driver]
    driver_target: str
    driver_options: Struct
    store_options: StoreOptions


def configure(
    given: Mapping[str, object], file: Path | None, use_log_format: Callable[[Any], None] = lambda _: None
) -> Configuration:
    """`given` holds what flags and the environment set, and None for the rest.

    `use_log_format` hears of the format as soon as it is known, so that a complaint can be made in it.
    """
    use_log_format(given.get("log_format"))
    stored = _read(file) if file else {}
    use_log_format(given.get("log_format") or stored.get("log_format", "text"))
    where = f" in {file}" if file else ""
    tables = {key: stored.pop(key) for key, value in list(stored.items()) if isinstance(value, dict)}
    _convert(stored, Settings, where, "")
    overrides = {key: value for key, value in given.items() if value is not None}
    # Either flag for the storage node overrides both keys of the file.
    if overrides.get("no_store") or overrides.get("attach"):
        stored |= {"no_store": False, "attach": False}
    defaults = {"dir": service_directory.state_directory()}
    settings = _convert(defaults | stored | overrides, Settings, "", "")
    _check(settings)
    service_directory.check_mounted(settings.dir)
    if "dir" not in overrides:
        service_directory.check_nothing_left_behind(settings.dir)
    name, driver_type, target = find_driver(settings.driver)
    _check_tables(tables.keys() - {name, "store"}, where)
    store_options = _convert(tables.get("store", {}), StoreOptions, where, "store.")
    options = _convert(tables.get(name, {}), driver_type.options_type, where, f"{name}.")
    # A driver checks its spec when it is made. Do so now, before a directory or a key has been.
    host, port = split_address(settings.listen)
    timeout_s = settings.timeout or driver_type.default_timeout_s
    trial = DriverSettings(
        target, "", settings.advertise or host, port, (bytes(32),), timeout_s, options=options
    )
    driver_type(trial, lambda events: None, lambda error: None)
    return Configuration(settings, name, driver_type, target, options, store_options)


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise InvalidInput(f"The configuration file {file} is larger than {MAX_FILE_BYTES} bytes.")
        stored = tomllib.loads(text)
    except OSError as error:
        raise InvalidInput(f"Cannot read the configuration file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"The configuration file {file} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The configuration file {file} is not valid TOML: {error}.") from None
    for key in ("dir", "key_file"):
        if stored.get(key) and isinstance(stored[key], str):
            stored[key] = str(file.parent / os.path.expanduser(stored[key]))
    return stored


def _convert[S: Struct](values: dict[str, Any], kind: type[S], where: str, prefix: str) -> S:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        path = path.rstrip("`")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
            key = f"{prefix}{path and path + '.'}{unknown[1]}"
            raise InvalidInput(
                f"There is no setting {key!r}{where}{_hint(unknown[1], _keys(kind))}"
            ) from None
        raise InvalidInput(
            f"The setting {(prefix + path).rstrip('.')}{where} is wrong: {problem.rstrip('.')}."
        ) from None


def _keys(kind: type[Struct]) -> list[str]:
    """The keys of a table and of those inside it."""
    return [key for part in msgspec.json.schema(kind)["$defs"].values() for key in part.get("properties", ())]


def _check_tables(names: Iterable[str], where: str) -> None:
    """One file may serve several drivers, so the tables of those not chosen are let be."""
    for name in names:
        known = ["store", *entry_points(group="sheepgroup.drivers").names]
        if name not in known:
            raise InvalidInput(f"There is no table [{name}]{where}{_hint(name, known)}")


def _hint(word: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"; did you mean {close[0]!r}?"
    if word in Settings.__struct_fields__:
        return "; move it above the first [table]."
    return f"; known are {', '.join(sorted(known))}." if known else "."


def _check(settings: Settings) -> None:
    if not settings.dir:
        raise InvalidInput("A node needs a directory: give --dir, or `dir` in the configuration file.")
    if "\0" in settings.dir + settings.key_file + settings.driver:
        raise InvalidInput("A path cannot hold a NUL character.")
    if settings.no_store and settings.attach:
        raise InvalidInput("--no-store and --attach exclude each other.")
    if settings.no_store and settings.weight:
        raise InvalidInput("A node with --no-store holds no data, so it cannot have a weight.")
    for address in (settings.listen, *filter(None, (settings.store_listen, settings.metrics))):
        split_address(address)
    if settings.advertise:
        try:
            split_address(join_address(settings.advertise, 0))
            if ":" in settings.advertise:
                ipaddress.IPv6Address(settings.advertise)
        except InvalidInput, ValueError:
            raise InvalidInput(
                f"--advertise takes a host without a port, not {settings.advertise!r}."
            ) from None
    if settings.name is not None:
        check_name("node name", settings.name)
    if settings.zone is not None:
        check_name("zone", settings.zone, may_be_empty=True)
    if settings.weight is not None:
        check_weight(settings.weight)
