from contextlib import closing
from types import SimpleNamespace

import pytest

from sheepgroup.testing.conformance.group import Group
from sheepgroup.testing.conformance.rules import ContractBroken
from sheepgroup.testing.conformance.server_suite import ServerConformance
from sheepgroup.testing.conformance.suite import DriverConformance as Kit

CASES = {
    "Reorders": (Kit.test_members_that_start_at_once_deliver_in_one_order, "out of order"),
    "LosesLargeMessages": (Kit.test_messages_of_every_size_arrive_whole, "with a gap"),
    "HidesGoodbyes": (Kit.test_a_goodbye_follows_the_leavers_messages_down_to_the_last_member, "to be gone"),
    "SpeaksAfterEviction": (Kit.test_members_that_expel_each_other_do_not_split, "before its first view"),
    "EndlessLease": (Kit.test_a_lone_member_founds_a_group_and_has_a_lease, "too long a lease"),
    "ConfirmsItself": (
        Kit.test_with_the_default_timeout_a_frozen_member_is_dropped_and_comes_back,
        "confirmed_at of .* is after",
    ),
    "UnboundedQueue": (Kit.test_a_slow_member_slows_senders_and_loses_nothing, "never held the sender back"),
    "IgnoresKeys": (Kit.test_nobody_joins_without_the_key, "The stranger got in"),
    "DeliversInsideSend": (Kit.test_a_lone_member_founds_a_group_and_has_a_lease, "from inside"),
}


@pytest.mark.parametrize("driver", CASES)
def test_the_kit_catches_a_driver_that(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(Kit, "queue_limit_bytes", 16 << 20)
    conformance_test, complaint = CASES[driver]
    timeout_s = Kit.timeout_s if driver == "IgnoresKeys" else Kit.long_timeout_s
    group = Group(
        tmp_path, f"tests.functional.local.altered_drivers:{driver}", f"{tmp_path}/g", {}, timeout_s
    )
    with closing(group), pytest.raises(ContractBroken, match=complaint):
        conformance_test(Kit(), group)


def test_the_kit_catches_a_driver_that_renews_its_lease_without_its_server(tmp_path):
    unused_server = SimpleNamespace(pause=lambda: None, resume=lambda: None)
    group = Group(tmp_path, "sheepgroup_drivers.local.driver:LocalDriver", f"{tmp_path}/g", {}, Kit.timeout_s)
    with closing(group), pytest.raises(ContractBroken, match="renewed while the server was paused"):
        ServerConformance().test_a_long_pause_of_the_server_ends_every_lease(group, unused_server)
