from bench.report import Figure, as_json, as_table


def figure(subject, samples, unit="ms", **more):
    return Figure("case", more.pop("what", "failover"), subject, tuple(samples), unit, **more)


def test_a_ratio_above_one_always_means_that_we_win():
    time, rate = figure("ours", [10]), figure("ours", [10], "locks/s")
    peers = [figure("slow", [40], peer=True), figure("quick", [5], peer=True)]
    peers += [figure("slow", [2], "locks/s", peer=True), figure("other", [1], what="start", peer=True)]
    assert list(time.ratios([time, rate, *peers]).items()) == [("quick", 0.5), ("slow", 4)]
    assert rate.ratios([time, rate, *peers]) == {"slow": 5}


def test_a_target_is_a_ceiling_for_a_time_and_a_floor_for_a_rate():
    assert figure("ours", [1, 2, 90], target=2).meets_target
    assert not figure("ours", [3], target=2).meets_target
    assert figure("ours", [3], "locks/s", target=2).meets_target
    assert not figure("ours", [1], "locks/s", target=2).meets_target


def test_the_table_and_the_json_show_a_miss_and_a_loss():
    figures = [figure("peer", [25], peer=True), figure("ours", range(101), target=20)]
    cells = [cell.strip() for cell in as_table(figures).splitlines()[2].strip("|").split("|")]
    assert cells == ["failover", "ours", "50 ms", "10 to 90", "101", "20 MISSED", "peer 0.5"]
    assert (
        as_json(figures)[1].items() >= {"median": 50, "meets_target": False, "ratios": {"peer": 0.5}}.items()
    )
