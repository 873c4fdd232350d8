"""The driver spec and the [zookeeper] table of the configuration file."""

import ipaddress
import re
import ssl
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sheepgroup.driver import BadDriverSpec, DriverError
from sheepgroup.errors import Denied
from sheepgroup.hosts import is_loopback, look_up_number
from sheepgroup.secret_files import check_private

MAX_PATH_BYTES = 100
MAX_NAME_BYTES = 253

_SERVER = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d{1,5})", re.ASCII)
_FORBIDDEN_IN_PATH = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\U0010ffff]")


class TlsOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password_file: str | None = None
    check_hostname: bool = True


class SaslOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    mechanism: Literal["DIGEST-MD5", "GSSAPI"] = "DIGEST-MD5"
    username: str | None = None
    password_file: str | None = None
    service: str = "zookeeper"
    principal: str | None = None


class ZooKeeperOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tls: TlsOptions | None = None
    sasl: SaslOptions | None = None

    def check(self) -> None:
        if self.tls and bool(self.tls.cert_file) != bool(self.tls.key_file):
            raise BadDriverSpec("In [zookeeper.tls], give both cert_file and key_file, or neither.")
        sasl = self.sasl
        if sasl and sasl.mechanism == "DIGEST-MD5" and not (sasl.username and sasl.password_file):
            raise BadDriverSpec("In [zookeeper.sasl], DIGEST-MD5 needs a username and a password_file.")

    def client_arguments(self) -> dict[str, Any]:
        """Arguments for `KazooClient`. Reads the files, so that a bad one fails now and is not retried."""
        arguments = _tls_arguments(self.tls) if self.tls else {}
        if self.sasl:
            arguments["sasl_options"] = _sasl_options(self.sasl)
        return arguments


class Target(Struct, frozen=True):
    servers: str
    path: str

    @classmethod
    def parse(cls, target: str) -> Target:
        servers, _, path = target.partition("/")
        for server in servers.split(","):
            match = _SERVER.fullmatch(server)
            if not match or not 0 < int(match[2]) < 65536 or (match[1] and not _is_ipv6(match[1])):
                raise BadDriverSpec(f"The ZooKeeper server {server!r} is not HOST:PORT, such as zk1:2181.")
            if not match[1] and not _may_resolve(host := server.rpartition(":")[0]):
                raise BadDriverSpec(
                    f"The ZooKeeper host {host!r} can never resolve: it is no valid IP address or name."
                )
        if not path:
            raise BadDriverSpec(
                f"The driver spec needs a path for the cluster: zookeeper:{servers}/sheepgroup."
            )
        names = path.split("/")
        if len(path.encode(errors="replace")) >= MAX_PATH_BYTES:
            raise BadDriverSpec(f"A ZooKeeper path may have {MAX_PATH_BYTES} bytes at most.")
        if {"", ".", ".."} & set(names) or _FORBIDDEN_IN_PATH.search(path):
            raise BadDriverSpec(
                f"{'/' + path!r} is not a ZooKeeper path: it may not end in a slash, "
                "or hold an empty name, a . or .., a control character or an emoji."
            )
        if names[0] == "zookeeper":
            raise BadDriverSpec(
                "The path /zookeeper is the server's own: choose another, such as /sheepgroup."
            )
        return cls(servers, f"/{path}")

    @property
    def on_this_machine(self) -> bool:
        return all(is_loopback(server.rpartition(":")[0].strip("[]")) for server in self.servers.split(","))


def _may_resolve(host: str) -> bool:
    if re.fullmatch(r"[\d.]+", host):
        return bool(look_up_number(host, 0))
    return len(host.removesuffix(".")) <= MAX_NAME_BYTES


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def _check_private(path: str) -> None:
    try:
        check_private(Path(path))
    except Denied as error:
        raise DriverError(str(error)) from None


def _read_password(path: str) -> str:
    try:
        _check_private(path)
        return Path(path).read_text("utf-8").rstrip("\r\n")
    except (OSError, ValueError) as error:
        raise DriverError(f"Cannot read the ZooKeeper password file {path}: {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _tls_arguments(tls: TlsOptions) -> dict[str, Any]:
    # With no password at all, OpenSSL would prompt for that of an encrypted key.
    password = _read_password(tls.key_password_file) if tls.key_password_file else ""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    files = tls.ca_file
    try:
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        if tls.cert_file and tls.key_file:
            files = f"{tls.cert_file} and {tls.key_file}"
            _check_private(tls.key_file)
            context.load_cert_chain(tls.cert_file, tls.key_file, password)
    except (OSError, ValueError) as error:
        raise DriverError(f"Cannot load {files} for TLS to ZooKeeper: {_cause(error)}.") from None
    return {
        "use_ssl": True,
        "ca": tls.ca_file,
        "certfile": tls.cert_file,
        "keyfile": tls.key_file,
        "keyfile_password": password,
        "check_hostname": tls.check_hostname,
    }


def _sasl_options(sasl: SaslOptions) -> dict[str, str]:
    options = {
        "mechanism": sasl.mechanism,
        "service": sasl.service,
        "username": sasl.username,
        "password": _read_password(sasl.password_file) if sasl.password_file else None,
        "principal": sasl.principal,
    }
    return {name: value for name, value in options.items() if value is not None}
