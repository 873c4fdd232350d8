import itertools
import math
import random

import pytest

from sheepgroup.testing.linearizability import ANY, NotLinearizable, Operation, check_history


def done(kind, value, began, ended, outcome="ok", expected=ANY):
    return Operation("key", kind, began, value, expected, ended, outcome)


def accepted(history):
    try:
        check_history(history)
    except NotLinearizable:
        return False
    return True


def test_a_stale_read_is_caught_and_shown():
    with pytest.raises(NotLinearizable, match=r"get 1: ok"):
        check_history([done("put", 1, 0, 1), done("put", 2, 2, 3), done("get", 1, 4, 5)])


def test_an_unknown_write_may_take_effect_late_but_only_once():
    history = [Operation("key", "put", 0, 1), done("put", 2, 1, 2), done("get", 1, 3, 4)]
    assert accepted(history)
    assert not accepted([*history, done("put", 3, 5, 6), done("get", 1, 7, 8)])


def by_trying_every_order(history):
    known = [each for each in history if each.outcome != "unknown"]
    unknown = [each for each in history if each.outcome == "unknown"]

    def works(order):
        state = None
        for place, each in enumerate(order):
            if any(later.ended < each.began for later in order[place + 1 :]):
                return False
            if each.kind == "get":
                result = "ok" if each.value == state else "wrong"
            elif each.expected not in (ANY, state):
                result = "conflict"
            else:
                result, state = "not found" if state is None is each.value else "ok", each.value
            if each.outcome not in (result, "unknown"):
                return False
        return True

    subsets = (subset for size in range(len(unknown) + 1) for subset in itertools.combinations(unknown, size))
    return any(works(order) for subset in subsets for order in itertools.permutations([*known, *subset]))


def test_the_search_agrees_with_trying_every_order():
    chance, verdicts = random.Random(1), []
    for _ in range(1500):
        history = []
        for number in range(5):
            kind, began = chance.choice(("get", "put", "put", "delete")), chance.random() * 3
            some_value = chance.choice((None, None, 0, 1, 2, 3))
            if kind == "get":
                history.append(done(kind, some_value, began, began + chance.random()))
                continue
            expected = chance.choice((ANY, some_value))
            outcome = chance.choice(("ok", "unknown", "conflict" if expected is not ANY else "ok"))
            outcome = "not found" if kind == "delete" and chance.random() < 0.2 else outcome
            ended = math.inf if outcome == "unknown" else began + chance.random()
            history.append(done(kind, number if kind == "put" else None, began, ended, outcome, expected))
        verdicts.append(by_trying_every_order(history))
        assert accepted(history) == verdicts[-1], "\n".join(map(str, history))
    assert 100 < sum(verdicts) < 1400
