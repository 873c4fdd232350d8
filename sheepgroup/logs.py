"""Log lines on stderr, as text or JSON."""

import json
import logging
import sys
import threading
from collections.abc import Iterable
from datetime import UTC, datetime

from sheepgroup.streams import make_output_wait


def printable(text: str) -> str:
    """The text with control characters escaped, so that a name cannot forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escaped(name: str) -> str:
    """As `printable`, with backslashes doubled, so that no two names come out alike."""
    return printable(name.replace("\\", "\\\\"))


class _Formatter(logging.Formatter):
    as_json = False
    node = ""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self.as_json:
            line = {"time": time, "level": level, "node": self.node, "part": record.name, "message": message}
            return json.dumps(line | {"trace": trace} if trace else line)
        return printable(f"{time} {level:7} {self.node}: {message}") + (trace and f"\n{trace}")


_formatter = _Formatter()


def start_logging(node: str) -> None:
    """Also takes in what Python would print by itself, which would not be JSON."""
    make_output_wait()
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    threading.excepthook = lambda uncaught: _log_uncaught(uncaught.exc_value)
    for library in ("asyncio", "grpc"):
        logging.getLogger(library).setLevel(logging.WARNING)
    log_as(node)


def _log_uncaught(error: BaseException | None) -> None:
    logging.getLogger("sheepgroup").error("This is a fault in Sheepgroup.", exc_info=error)


def log_as(node: str) -> None:
    _formatter.node = node


def set_log_style(log_format: str, level: str = "info") -> None:
    _formatter.as_json = log_format == "json"
    logging.getLogger().setLevel(level.upper())


def follow_log_styles(lines: Iterable[str]) -> None:
    """Takes each line, FORMAT LEVEL, as it comes."""

    def follow() -> None:
        for line in lines:
            set_log_style(*line.split())

    threading.Thread(target=follow, name="log styles", daemon=True).start()


def logs_json() -> bool:
    return _formatter.as_json
