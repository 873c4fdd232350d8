"""What `serve` tells its storage node, on its stdin: this as one line of JSON, and then any new log styles.

So the process may be started, and import what it needs, before the daemon has a port or a certificate.
"""

from msgspec import Struct

from sheepgroup.rpc.credentials import Credentials
from sheepgroup.store.options import StoreOptions


class StartupSettings(Struct, frozen=True):
    node: str
    """HOST:PORT of the group daemon."""
    credentials: Credentials
    listen: str
    advertise: str
    """The host to publish."""
    options: StoreOptions
    log_format: str
    log_level: str
