"""The rules that no simple change to a working driver would break."""

import pytest

from sheepgroup.driver import Departure, View
from sheepgroup.testing.conformance.journal import Lease
from sheepgroup.testing.conformance.rules import Chapter, ContractBroken, Stay, check

A, B = b"a", b"b"
BOTH = View(1, (A, B), (A, B), {})
ONLY_A = View(2, (A,), (), {B: Departure.SILENT})
ONLY_B = View(2, (B,), (), {A: Departure.SILENT})


def stay(member, messages, *later_views, leases=()):
    result = Stay(member.decode(), member, [Chapter(BOTH, 0.0, messages)], sent=[1], leases=list(leases))
    result.chapters += [Chapter(view, 10.0) for view in later_views]
    for sender, fingerprint in messages:
        result.heard[sender].append(fingerprint)
    return result


def test_a_dropped_member_may_lag_and_keep_its_lease_for_lease_s():
    check([stay(A, [(A, 1), (B, 1)], ONLY_A), stay(B, [(A, 1)], leases=[Lease(12.0, 10.0, 2.0)])])


@pytest.mark.parametrize(
    ("stays", "complaint"),
    [
        ([stay(A, [], ONLY_A), stay(B, [], ONLY_B)], "split"),
        ([stay(A, [(A, 1), (B, 1)]), stay(B, [(B, 1), (A, 1)])], "different orders"),
        ([stay(A, [], ONLY_A), stay(B, [(B, 1)])], "missed what"),
        ([stay(A, [], ONLY_A), stay(B, [], leases=[Lease(12.5, 10.5, 2.0)])], "outlasted"),
        ([stay(A, [], View(2, (A,), (), {B: Departure.GOODBYE})), stay(B, [])], "overtook"),
        ([stay(A, [], View(2, (B, A), (), {})), stay(B, [])], "oldest first"),
        ([stay(A, [], View(1, (A,), (), {B: Departure.GONE})), stay(B, [])], "follows view 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_rule_is_named(stays, complaint):
    with pytest.raises(ContractBroken, match=complaint):
        check(stays)
