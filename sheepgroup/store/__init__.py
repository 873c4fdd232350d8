"""The storage node: a process beside the group daemon, and an ordinary client of its public API."""
