"""Log lines on stderr, as text or JSON."""

import json
import logging
from datetime import UTC, datetime


def printable(text: str) -> str:
    """The text with control characters escaped, so that a name cannot forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, node: str) -> None:
        super().__init__()
        self._as_json = as_json
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": time, "level": level, "node": self._node, "part": record.name, "message": message}
            return json.dumps(line | {"trace": trace} if trace else line)
        return printable(f"{time} {level:7} {self._node}: {message}") + (trace and f"\n{trace}")


def set_up_logging(log_format: str, node: str, level: str = "info") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json", node))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    for library in ("asyncio", "grpc"):
        logging.getLogger(library).setLevel(logging.WARNING)
