"""Lines for the log. Those that a sender without the key can cause are limited in rate and in number."""

from msgspec import Struct

REPEAT_S = 60.0
CURRENT_S = 15.0
MAX_NOTICES = 16


class _Notice(Struct):
    logged_at: float
    seen_at: float


class Notices:
    def __init__(self) -> None:
        self.lines: list[tuple[bool, str]] = []
        """Not yet logged, each with whether it is a warning."""
        self._notices: dict[str, _Notice] = {}

    def log(self, text: str, *, warning: bool = False) -> None:
        self.lines.append((warning, text))

    def warn(self, now: float, text: str, *, unauthenticated: bool = False) -> None:
        """Logs a recurring problem once in `REPEAT_S`.

        Unauthenticated senders may fill only half the table, so that they cannot crowd out other warnings.
        """
        notice = self._notices.get(text)
        if notice and now - notice.logged_at < REPEAT_S:
            notice.seen_at = now
            return
        self._notices = {
            old: notice for old, notice in self._notices.items() if now - notice.logged_at < REPEAT_S
        }
        if len(self._notices) < (MAX_NOTICES if unauthenticated else 2 * MAX_NOTICES):
            self._notices[text] = _Notice(now, now)
            self.log(text, warning=True)

    def current(self, now: float) -> tuple[str, ...]:
        return tuple(text for text, notice in self._notices.items() if now - notice.seen_at < CURRENT_S)
