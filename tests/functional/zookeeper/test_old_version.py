from tests.functional.test_upgrade import released  # noqa: F401


def test_old_nodes_are_refused_after_a_crash_an_upgrade_and_the_loss_of_the_oldest(make_cluster, released):  # noqa: F811
    cluster = make_cluster("zookeeper", store=False, timeout_s=2)
    for number in range(5):
        cluster[number].env = released
    cluster.start(0, 1).format().crash()
    cluster[0].env = cluster[1].env = {}
    term = cluster.start(0).start(1).wait_running().kill(0).wait_running().info().term
    cluster.launch(2, 3, 4)
    for number in (2, 3, 4):
        assert cluster.wait_exit(number) == 3
        assert "(version): it speaks protocol 1, and the group 2" in cluster[number].log()
    assert cluster.wait_running().info().term == term
