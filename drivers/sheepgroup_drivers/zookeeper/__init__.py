"""The ZooKeeper driver: one fenced queue of views and messages, kept by a ZooKeeper ensemble.

`roster`, `stream`, `chain`, `roll_call` and `lease` decide, and do no I/O. `session` hides kazoo and its
thread. `layout` describes the znodes, and `seal` keeps their data from the server. The other modules are the
tasks of one incarnation, which `member` runs.
"""
