"""Failures that a person can act on. The text of each is a whole sentence, shown without a traceback."""


class SheepgroupError(Exception):
    exit_status = 1


class InvalidInput(SheepgroupError):
    """The request is wrong in itself, and would fail again."""

    exit_status = 2


class JoinRefused(SheepgroupError):
    exit_status = 3


class NotFound(SheepgroupError):
    exit_status = 4


class WrongState(SheepgroupError):
    """The request is well formed, but the cluster or the object is not in the state that it needs."""


class Unavailable(SheepgroupError):
    """No answer can be given now. A change that was asked for may or may not have been made."""


class TimedOut(Unavailable):
    """The caller's deadline passed."""


class LockLost(Unavailable):
    """The lock was lost before its holder gave it back. A message that it fenced was not delivered."""


class Denied(SheepgroupError):
    """The key or certificate does not allow this."""


class LimitReached(SheepgroupError):
    """A stated limit, or the disk, has no room for more."""


class Damaged(SheepgroupError):
    """Stored or received bytes are not what was written."""
