"""The endurance run proves something only if its checks can fail."""

from contextlib import suppress

import pytest

from bench.endurance_clients import Listener, Register, check_holds
from sheepgroup.errors import Unavailable


def no_answer():
    raise Unavailable


def replay(story):
    """w1 writes 1, ?1 writes it and gets no answer, r1 reads it; 0 stands for no object."""
    register = Register("key")
    for kind, digit in story.split():
        value = int(digit) or None
        if kind == "r":
            register.read(value)
        else:
            with suppress(Unavailable):
                register.write(value, no_answer if kind == "?" else lambda: None)


@pytest.mark.parametrize("story", ["r0 w1 r1 w0 r0", "w1 ?2 r1 r2 r2", "?1 w2 r2 r1", "?0 ?0 w1 r0 w2 r0"])
def test_a_linearizable_story_passes(story):
    replay(story)


@pytest.mark.parametrize("story", ["r1", "w1 r0", "w1 w2 r1", "w1 w0 r1", "w1 ?2 r2 r1", "?1 r1 w2 r1"])
def test_a_lost_stale_or_invented_value_is_caught(story):
    with pytest.raises(AssertionError, match="was read as"):
        replay(story)


def test_two_holders_at_once_and_a_token_that_does_not_grow_are_caught():
    check_holds([(3, 4, 8), (1, 2, 7)])
    with pytest.raises(AssertionError, match="overlapped"):
        check_holds([(1, 3, 7), (2, 4, 8)])
    with pytest.raises(AssertionError, match="granted after"):
        check_holds([(1, 2, 7), (3, 4, 7)])


@pytest.mark.parametrize("wrong", [b"0 5", b"0 4"])
def test_a_doubled_or_late_message_is_caught(wrong):
    listener = Listener(client=None, stop=None)
    listener.hear(b"0 5")
    with pytest.raises(AssertionError, match="twice, or late"):
        listener.hear(wrong)
