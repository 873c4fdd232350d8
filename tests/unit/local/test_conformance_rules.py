"""The rules that no simple change to a working driver would break."""

import pytest

from sheepgroup.driver import Departure, View
from sheepgroup.testing.conformance.rules import ContractBroken, DeliveredView, IncarnationLog, check
from sheepgroup.testing.conformance.trace import Lease

A, B = b"a", b"b"
BOTH = View(1, (A, B), (A, B), {})
ONLY_A = View(2, (A,), (), {B: Departure.SILENT})
ONLY_B = View(2, (B,), (), {A: Departure.SILENT})


def history(member, messages, *later_views, leases=(), confirmed_at=0.0):
    result = IncarnationLog(
        member.decode(), member, [DeliveredView(BOTH, 0.0, messages)], sent=[1], leases=list(leases)
    )
    result.confirmed_at = confirmed_at
    result.views += [DeliveredView(view, 10.0) for view in later_views]
    for sender, fingerprint in messages:
        result.received[sender].append(fingerprint)
    return result


def test_a_dropped_member_may_lag_and_keep_its_lease_for_lease_s():
    check([history(A, [(A, 1), (B, 1)], ONLY_A), history(B, [(A, 1)], leases=[Lease(12.0, 10.0, 2.0)])])


@pytest.mark.parametrize(
    ("histories", "complaint"),
    [
        ([history(A, [], ONLY_A), history(B, [], ONLY_B)], "split"),
        ([history(A, [(A, 1), (B, 1)]), history(B, [(B, 1), (A, 1)])], "different orders"),
        ([history(A, [], ONLY_A), history(B, [(B, 1)])], "missed what"),
        ([history(A, [], ONLY_A), history(B, [], leases=[Lease(12.5, 10.5, 2.0)])], "outlasted"),
        ([history(A, [], ONLY_A), history(B, [], confirmed_at=10.5)], "confirmed_at of b.* is after"),
        ([history(A, [], View(2, (A,), (), {B: Departure.GOODBYE})), history(B, [])], "overtook"),
        ([history(A, [], View(2, (B, A), (), {})), history(B, [])], "oldest first"),
        ([history(A, [], View(1, (A,), (), {B: Departure.GONE})), history(B, [])], "follows view 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_rule_is_named(histories, complaint):
    with pytest.raises(ContractBroken, match=complaint):
        check(histories)
