"""The ZooKeeper driver: one fenced queue of views and messages, kept by a ZooKeeper ensemble.

`roster`, `stream` and `lease` decide, and do no I/O. `session` hides kazoo and its thread. The other modules
are the tasks of one incarnation, which `member` runs. `layout` describes the znodes.
"""
