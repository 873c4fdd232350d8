"""Sealed, redundant UDP links. `core` is the protocol, with no I/O; `shell` runs it on sockets."""
