"""What the doctor reports."""

from enum import StrEnum

from msgspec import Struct


class Result(StrEnum):
    OK = "ok"
    PROBLEM = "problem"
    UNCHECKED = "unchecked"


class Finding(Struct, frozen=True):
    check: str
    result: Result
    text: str
    remedy: str = ""
    """How to mend a problem, or how to get a check made."""
    peer: str | None = None
    """The address of the peer or server that it is about."""


def ok(check: str, text: str, peer: str | None = None) -> Finding:
    return Finding(check, Result.OK, text, "", peer)


def problem(check: str, text: str, remedy: str, peer: str | None = None) -> Finding:
    return Finding(check, Result.PROBLEM, text, remedy, peer)


def unchecked(check: str, text: str, remedy: str, peer: str | None = None) -> Finding:
    return Finding(check, Result.UNCHECKED, text, remedy, peer)
