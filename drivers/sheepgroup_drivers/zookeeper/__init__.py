"""The ZooKeeper driver: one fenced queue of views and messages, kept by a ZooKeeper ensemble.

`membership`, `stream`, `hash_chain`, `barrier` and `lease` decide, and do no I/O. `session` hides kazoo
and its thread. `layout` describes the znodes, and `seal` encrypts their data. The other modules are the
tasks of one incarnation, which `member` runs.
"""
