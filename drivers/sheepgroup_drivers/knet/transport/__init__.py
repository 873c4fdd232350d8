"""Encrypted, redundant UDP links. `core` is the protocol, with no I/O; `udp` runs it on sockets."""
