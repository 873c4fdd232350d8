"""A group of processes on one machine, in shared memory.

There is no lock, so a member that dies or freezes at any instruction holds nobody up. Each member writes
batches of messages into a ring buffer of its own, and orders each batch with one atomic append to a shared
log. Joins and departures are records in that log too, so all its readers see the same stream. Members wake
each other through FIFOs, which the kernel closes when their owner dies.
"""
