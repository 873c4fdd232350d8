"""Runs the commands of the README and of the tutorial as they stand."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.network import Network

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs" / "tutorial.md"
PATH = f"{Path(sys.executable).parent}:{os.defpath}"
MACHINES = "abc"


def steps(text):
    """Each command, with its machine and the output that the page shows for it."""
    consoles = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    return re.findall(r"^(\w)\$ (.*)\n((?:(?!\w\$ ).*\n)*)", consoles, re.MULTILINE)


class Machine:
    def __init__(self, cluster, host, home):
        home.mkdir()
        self.cluster, self.host, self.home = cluster, host, home
        # The machines share a disk, so a copy between them is a copy between home folders.
        self.profile = """
            unset SHEEPGROUP_KEY_FILE SHEEPGROUP_NODE XDG_CONFIG_HOME
            ssh() { (cd "../$1" && "${@:2}"); }
            scp() { cp "$1" "$2" "../${3/://}"; }
        """

    def shell(self, command, **options):
        env = {"HOME": str(self.home), "PATH": PATH}
        program = [*self.host.prefix, "bash", "-eo", "pipefail", "-c"]
        return self.cluster.spawn(self.profile + command, program=program, env=env, cwd=self.home, **options)

    def output(self, command):
        process = self.shell(command)
        said, errors = process.communicate(timeout=60)
        return process.returncode, said + errors

    def serve(self, command):
        self.serve_command = command
        with (self.home / "log").open("a") as log:
            self.daemon = self.shell(f"exec {command}", stderr=log)


@pytest.mark.drivers("knet")
def test_the_tutorial_works_as_it_is_written(cluster, tmp_path):
    needs.namespaces()
    with Network(len(MACHINES)) as network:
        text = re.sub(
            r"192\.0\.2\.(\d)", lambda found: network.hosts[int(found[1]) - 1].address, TUTORIAL.read_text()
        )
        machines = {
            name: Machine(cluster, host, tmp_path / host.address)
            for name, host in zip(MACHINES, network.hosts, strict=True)
        }
        assert len(steps(text)) == len(re.findall(r"^\w\$ ", text, re.MULTILINE)) > 0
        for name, command, shown in steps(text):
            follow(machines[name], command, shown.strip())


def follow(machine, command, shown):
    if command.startswith("sheepgroup serve"):
        machine.serve(command)
    elif command == "^C":
        machine.daemon.send_signal(signal.SIGINT)
        assert machine.daemon.wait(60) == 0
    elif command == "!!":
        assert machine.daemon.wait(60) == 0
        machine.serve(machine.serve_command)
    elif command.startswith("export"):
        machine.profile += f"{command}\n"
    elif shown.startswith("…"):
        # A person looks again until it shows.
        wait_until(
            lambda: shown[2:] in machine.output(command)[1], lambda: f"{shown} in {machine.output(command)}"
        )
    else:
        status, said = machine.output(command)
        assert status == 0, said
        assert not shown or said.strip() == shown


def test_the_readmes_commands_work_against_dev(make_cluster):
    cluster = make_cluster("local")
    (commands,) = re.findall(r"```sh\n(sheepgroup .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    dev = cluster.spawn("dev", "--listen", cluster[0].address)
    said = cluster.run(commands, program=["bash", "-eo", "pipefail", "-c"], env={"PATH": PATH}).stdout
    assert re.search(r"^baa\n\d+\n.*formatted", said, re.MULTILINE | re.DOTALL)
    dev.terminate()
    assert dev.wait(60) == 0


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_of_the_manual_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
