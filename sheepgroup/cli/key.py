"""`sheepgroup key`"""

import os
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from sheepgroup.cli.options import PATH, Duration, json_option
from sheepgroup.cli.output import iso_time, say_json, say_prose, say_table
from sheepgroup.errors import InvalidInput, SheepgroupError, WrongState
from sheepgroup.rpc.credentials import Credentials, Role
from sheepgroup.rpc.keys import fingerprint, key_path, new_key, read_keys, write_keys

_ROLL = "Copy the file to every node, and restart the nodes one at a time."


@click.group()
def key() -> None:
    """Make, rotate and delegate the cluster key.

    These commands work on the file $SHEEPGROUP_KEY_FILE, by default ~/.config/sheepgroup/cluster.key, and
    ask no node. To rotate the key: add, use, drop.
    """


def _find(keys: tuple[bytes, ...], wanted: str) -> bytes:
    for each in keys:
        if fingerprint(each) == wanted.lower():
            return each
    raise InvalidInput(f"{key_path()} has no key {wanted}; it has {', '.join(map(fingerprint, keys))}.")


def _put_first(keys: tuple[bytes, ...], wanted: str) -> tuple[bytes, ...]:
    first = _find(keys, wanted)
    return (first, *(each for each in keys if each != first))


def _rewrite(keys: tuple[bytes, ...]) -> None:
    path = key_path().resolve()
    before = path.stat()
    write_keys(path, keys, replace=True)
    # Root may rotate the key of a service's user, who must still be able to read it.
    os.chown(path, before.st_uid, before.st_gid)
    path.chmod(before.st_mode)


@key.command()
def new() -> None:
    """Make the key file for a new cluster. It never replaces one."""
    path, secret = key_path(), new_key()
    try:
        write_keys(path, (secret,), replace=False)
    except FileExistsError:
        raise WrongState(
            f"{path} exists, and was left as it is; `sheepgroup key add` begins a rotation."
        ) from None
    say_prose(
        f"Wrote the key {fingerprint(secret)} to {path}. Copy the file to every node, and keep it secret."
    )


@key.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """Show the keys' fingerprints, which are not secret, to compare machines."""
    keys = read_keys(key_path())
    if as_json:
        say_json([{"key": fingerprint(each), "in_use": each == keys[0]} for each in keys])
    else:
        say_table(
            ("KEY", "STATE"), ((fingerprint(k), "in use" if k == keys[0] else "accepted") for k in keys)
        )


@key.command()
def add() -> None:
    """Rotation, pass 1: add a new key, accepted but not yet used."""
    keys = read_keys(key_path())
    if len(keys) > 1:
        raise WrongState(
            f"A rotation is under way: {key_path()} has {fingerprint(keys[0])} in use, and accepts "
            f"{fingerprint(keys[1])}. Finish it with `sheepgroup key use` and `sheepgroup key drop`."
        )
    secret = new_key()
    _rewrite((*keys, secret))
    added = fingerprint(secret)
    say_prose(f"Added the key {added} to {key_path()}.")
    say_prose(
        f"{_ROLL} Then give clients new certificates (`sheepgroup key export --key {added}`), "
        f"and run `sheepgroup key use {added}`.",
        "Next:",
        "cyan",
    )


@key.command()
@click.argument("wanted", metavar="KEY")
def use(wanted: str) -> None:
    """Rotation, pass 2: use a key that all nodes accept."""
    keys = _put_first(read_keys(key_path()), wanted)
    _rewrite(keys)
    say_prose(f"The key {fingerprint(keys[0])} is now the one in use in {key_path()}.")
    if len(keys) > 1:
        say_prose(f"{_ROLL} Then run `sheepgroup key drop {fingerprint(keys[1])}`.", "Next:", "cyan")


@key.command()
@click.argument("unwanted", metavar="KEY")
def drop(unwanted: str) -> None:
    """Rotation, pass 3: stop accepting a key, and its certificates."""
    keys = read_keys(key_path())
    dropped = _find(keys, unwanted)
    if dropped == keys[0]:
        raise WrongState(f"The key {unwanted} is in use; first `sheepgroup key use` another.")
    _rewrite(tuple(each for each in keys if each != dropped))
    say_prose(f"Dropped the key {unwanted} from {key_path()}.")
    say_prose(f"{_ROLL} That ends the rotation.", "Next:", "cyan")


@key.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option(
    "--role",
    type=click.Choice([role.name.lower() for role in Role]),
    default="reader",
    help="A writer also stores, locks and notifies; an admin also changes the cluster; node is for your own "
    "storage node. Default: reader.",
)
@click.option("--valid-for", type=Duration(), default="90d", help="Such as 30m, 12h or 90d. Default: 90d.")
@click.option("--key", "signer", metavar="KEY", help="Sign with this key of the file, during a rotation.")
@click.option("--replace", is_flag=True, help="Write over the certificate in DIR, to renew it.")
def export(folder: Path, role: str, valid_for: timedelta, signer: str | None, replace: bool) -> None:
    """Write an expiring certificate, for a client that must not have the key."""
    keys = read_keys(key_path())
    files = Credentials.issue(
        _put_first(keys, signer) if signer else keys, Role[role.upper()], valid_for
    ).files()
    if not replace and (taken := [name for name in files if os.path.lexists(folder / name)]):
        raise WrongState(f"{folder / taken[0]} exists; --replace writes over it.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise SheepgroupError(f"{folder} is not a directory.") from None
    for name, content in files.items():
        (folder / name).unlink(missing_ok=True)
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
    expiry = iso_time(int((datetime.now(UTC) + valid_for).timestamp() * 1000))
    say_prose(f"Wrote a certificate for the role {role}, valid until {expiry}. Use it with:")
    say_prose(f"SHEEPGROUP_CERT_DIR={shlex.quote(str(folder.absolute()))}")
