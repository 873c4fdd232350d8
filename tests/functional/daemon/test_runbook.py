"""The runbook has every trouble, and its rolling restart works as it is written."""

import itertools
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sheepgroup.client.store import StoreClient
from sheepgroup.group.health import CODES
from sheepgroup.testing.cluster import wait_until

RUNBOOK = (Path(__file__).parents[3] / "docs" / "runbook.md").read_text()
PATH = f"{Path(sys.executable).parent}:{os.defpath}"
NAMES = "abc"


def section(title):
    return RUNBOOK.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_every_trouble_has_an_entry_with_its_health_and_a_remedy():
    entries = re.findall(r"^\| `([\w-]+)` \| (\w+) \| [^|]+ \| [^|]+ \|$", section("Troubles"), re.MULTILINE)
    assert entries == list(CODES.items())


def start_three(cluster, copies):
    for number, name in enumerate(NAMES):
        cluster[number].name = name
    return cluster.start(0, 1, 2).format(copies)


def restart_all(cluster):
    """Runs the script, standing in for systemd. Returns its status and whom it restarted."""
    (script,) = re.findall(r"```sh\n(.*?)```", section("Rolling restart"), re.DOTALL)
    script = re.sub(r"192\.0\.2\.(\d):7000", lambda found: cluster[int(found[1]) - 1].address, script)
    ssh = 'ssh() { echo "ssh $1"; read -r; }\n'
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
    shell = cluster.spawn(ssh + script, program=["bash", "-c"], env={"PATH": PATH}, **pipes)
    restarted = ""
    for line in shell.stdout:
        print(line, end="")
        if line.startswith("ssh "):
            restarted += line.split()[1]
            number = NAMES.index(restarted[-1])
            cluster.stop(number).launch(number)
            print(file=shell.stdin, flush=True)
    return shell.wait(60), restarted


@pytest.mark.drivers("knet")
def test_the_rolling_restart_fails_no_request(cluster):
    start_three(cluster, copies=3)
    done, written = threading.Event(), {}

    def load(number):
        with StoreClient(cluster[number].address, cluster.credentials()) as objects:
            for count in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                key, value = f"{number} {count % 50}", b"%d" % count
                if key in written:
                    assert objects.get(key) == written[key]
                objects.put(key, value)
                written[key] = value

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, number) for number in range(3)]
        try:
            wait_until(lambda: len(written) == 150 or any(each.done() for each in loads), "the load")
            assert restart_all(cluster) == (0, NAMES)
        finally:
            done.set()
        for each in loads:
            each.result()
    assert {key: cluster.objects().get(key) for key in written} == written


@pytest.mark.drivers("local")
def test_the_rolling_restart_stops_no_node_that_the_data_needs(cluster):
    assert restart_all(start_three(cluster, copies=1)) == (1, "")
    cluster.run("cluster", "health")
