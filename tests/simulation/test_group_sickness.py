"""G10 in the simulator, and the wrong shortcuts that it must catch."""

import pytest
from msgspec import structs

from sheepgroup.group import proposals, verdicts
from sheepgroup.group.state import GroupState
from simulators.group.sickness import sickness
from simulators.knet.under_group import KnetNetwork
from simulators.world import run_batch
from tests.simulation.test_group_planted_faults import first_seed_that_shows, replace


def sickness_on_knet(world):
    sickness(world, KnetNetwork)


@pytest.mark.soak
def test_one_sick_node_costs_at_most_that_node():
    run_batch(sickness, quick=60)


@pytest.mark.soak
def test_one_sick_node_costs_at_most_that_node_on_knet():
    run_batch(sickness_on_knet, quick=8)


def test_a_sick_member_that_need_not_acknowledge_is_caught(monkeypatch):
    @replace(monkeypatch, GroupState, "acknowledge")
    def excuse_the_sick(acknowledge, state, sender, ack, time_ms):
        state.unacked -= {each for each in state.unacked if state.announced[each].member.id in state.aside}
        return acknowledge(state, sender, ack, time_ms)

    @replace(monkeypatch, proposals, "must_renew")
    def renew_for_a_mark(must_renew, state):
        return must_renew(state) or any(state.active.record.member(node) for node in state.aside)

    monkeypatch.setattr(GroupState, "must_step_aside", lambda state, member: False)
    first_seed_that_shows("has not synced it", sickness)


def test_a_node_that_loses_its_vote_while_it_is_aside_is_caught(monkeypatch):
    monkeypatch.setattr(GroupState, "voters", GroupState.admitted)
    first_seed_that_shows("the loss of another stops the group", sickness_on_knet)


def test_blaming_the_accuser_is_caught(monkeypatch):
    monkeypatch.setattr(verdicts, "blame", lambda cut, needed: [(path[0], [path]) for path in sorted(cut)])
    first_seed_that_shows("lacks a node that is well", sickness)


def test_setting_aside_when_all_are_slow_is_caught(monkeypatch):
    @replace(monkeypatch, verdicts, "judge")
    def take_the_others_for_well(judge, findings):
        first = min(findings.answers, default="")
        answers = {
            node: structs.replace(each, well=each.well or node != first)
            for node, each in findings.answers.items()
        }
        return judge(structs.replace(findings, answers=answers))

    first_seed_that_shows("no change of members cures", sickness)


def test_keeping_aside_a_node_that_the_data_needs_is_caught(monkeypatch):
    monkeypatch.setattr(verdicts, "wanted_back", lambda aside, members, reports: set())
    first_seed_that_shows("the data waits for a node", sickness)


def test_a_return_without_dials_is_caught(monkeypatch):
    monkeypatch.setattr(verdicts, "_may_return", lambda node, findings: node in findings.returning)
    first_seed_that_shows("many records", sickness)
