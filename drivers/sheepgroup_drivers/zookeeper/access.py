"""The ZooKeeper logins, ACLs and encryption that are derived from the cluster keys."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from typing import Any

from kazoo.security import make_acl

from sheepgroup_drivers.zookeeper.seal import Sealer

USER = "sheepgroup"
DIGESTS = sorted(
    name for name in hashlib.algorithms_available if name.startswith(("sha1", "sha2", "sha3", "sha5", "md5"))
)
"""The hash algorithms that both Java and this Python have."""

Acl = Sequence[Any]


class Access:
    """A node logs in with each of its keys, and grants each of them access to the znodes that it creates.

    Each member's first key is in every other's list, so all can read each other during a rotation.
    """

    def __init__(self, keys: Sequence[bytes], path: str) -> None:
        # The server sees these passwords, so they are one-way hashes that are valid for this path only.
        purpose = f"zookeeper {path}".encode()
        passwords = sorted({hmac.digest(key, purpose, "sha256").hex() for key in keys})
        self.key_ids = [hmac.digest(key, b"zookeeper key id", "sha256")[:6] for key in keys]
        self.logins = [("digest", f"{USER}:{password}") for password in passwords]
        self.use_digest("sha1")
        self.creator: Acl = [make_acl("auth", "", all=True)]
        """The server replaces this by an entry for each identity that the session has logged in with."""
        self.shared: Acl = [make_acl("world", "anyone", read=True, create=True, delete=True)]
        """For the znodes above the cluster's path, under which other clusters may live."""
        self.sealer = Sealer(keys, path)
        self._keys = keys

    def use_digest(self, algorithm: str) -> None:
        """An ACL names a login by its hash, which must be made with the server's `digestAlg`."""
        ids = self._digest_ids(algorithm)
        self.full: Acl = [make_acl("digest", each, all=True) for each in ids]
        self.read_only: Acl = [make_acl("digest", each, read=True) for each in ids]

    def digest_in(self, acl: Acl) -> str | None:
        """The hash algorithm under which this ACL names one of our logins, if there is one."""
        named = {entry.id.id for entry in acl if entry.id.scheme == "digest"}
        return next((each for each in DIGESTS if named.intersection(self._digest_ids(each))), None)

    def _digest_ids(self, algorithm: str) -> list[str]:
        hashes = (hashlib.new(algorithm, login.encode(), usedforsecurity=False) for _, login in self.logins)
        return [f"{USER}:{base64.b64encode(each.digest()).decode()}" for each in hashes]

    def goodbye_macs(self, member: bytes) -> list[str]:
        """A MAC of the member under each key. One of them ends the name of its goodbye znode."""
        return [hmac.digest(key, b"zookeeper goodbye " + member, "sha256")[:16].hex() for key in self._keys]
