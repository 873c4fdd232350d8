"""Reports and failed joins, in a calm simulated cluster."""

import pytest

from sheepgroup.cli.history import fold
from sheepgroup.group.reports import DataReport, DataState, ShardReport
from simulators.group import operator
from simulators.group.host import Site
from simulators.group.model import ModelNetwork
from simulators.group.schedule import all_run, wait
from simulators.world import World


@pytest.fixture
def site():
    world = World(1)
    site = Site(world, ModelNetwork(world))
    site.network.calm()
    for _ in range(3):
        site.add_machine().start()
    world.run(3)
    operator.format_cluster(site.processes[0])
    assert wait(site, lambda: all_run(site.machines))
    return site


def report(process, state, **counts):
    data = DataReport(0, process.log.served_term, state, shards=ShardReport(**counts))
    process.step(process.node.report_data, data)
    return data


def test_changing_counts_are_sent_once_a_second_and_news_without_that_wait(site):
    sender, reader = site.processes[:2]
    table = reader.node.participant.reports
    for left in range(500, 0, -1):
        report(sender, DataState.RECOVERING, recovering=left)
        site.world.run(0.01)
    assert 4 <= table.version <= 6
    for state in (DataState.UNAVAILABLE, DataState.RECOVERED):
        latest = report(sender, state)
        site.world.run(0.4)
        assert table.reports == {sender.directory.node_id: latest}


def test_a_joiner_that_never_stores_its_record_is_shown_as_a_failed_join(site):
    first, joiner = site.processes[0], site.add_machine(timeout_s=1000)
    joiner.disk_hangs_until = 1000
    joiner.start()
    assert wait(site, lambda: first.log.served_term > 1)
    [epoch] = fold(entry.record for entry in first.log.entries(1, 2))
    assert epoch.summary() == "formatted by operator; then n3 failed to join"


def test_the_reports_of_a_large_cluster_come_in_a_few_bursts(site):
    for _ in range(29):
        site.add_machine().start()
    assert wait(site, lambda: all_run(site.machines))
    site.world.run(1)
    site.machines[-1].lose_power()
    term = site.processes[0].log.served_term
    assert site.world.run(5, lambda: all(process.log.served_term > term for process in site.processes))
    for process in site.processes:
        report(process, DataState.RECOVERED)
    table, versions = site.processes[0].node.participant.reports, set()
    for _ in range(50):
        site.world.run(0.02)
        versions.add(table.version)
    # A burst may straddle two of these steps.
    assert table.complete and len(versions) <= 2 * 8
