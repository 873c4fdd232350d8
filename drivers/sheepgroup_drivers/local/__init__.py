"""A group of processes on one machine, in shared memory.

There is no lock, so a member that dies or freezes at any instruction holds nobody up. Each member writes
its messages into a mapped ring of its own, and names each batch in the order log with one atomic append.
Changes of members are records in that log too, and all who read it by the same rules see the same stream.
A member's doorbell is a FIFO, which the kernel closes when the member dies.
"""
