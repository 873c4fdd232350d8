"""What all commands share: usage errors, the choice of node, interrupts, and completion."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

from sheepgroup.cli.main import sheepgroup
from sheepgroup.cli.output import say_json_list
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import SHEEPGROUP
from tests.functional.cli.histories import Story

DOCS = Path(__file__).parents[3] / "docs"


def every_command(command=sheepgroup, words=()):
    if not isinstance(command, click.Group):
        yield " ".join(words), command
        return
    for name in command.list_commands(None):
        yield from every_command(command.get_command(None, name), (*words, name))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("cluster status", "choose from info, health, format"),
        ("cluster info --jsno", "--json"),
        ("cluster info --node nowhere", "HOST:PORT"),
        ("cluster format --copies 0", "--copies"),
        ("cluster wait --timeout nan", "seconds"),
        ("epoch show 0", "range"),
        ("epoch show 1 2", "extra argument"),
        ("epoch list --since yesterday", "such as"),
        ("node set n0", "--zone"),
        ("node set n0 --weight -1", "weight"),
        ("lock run alone", "COMMAND"),
        (f"lock run {'x' * 256} -- true", "255 bytes"),
        ("key export somewhere --role root", "reader"),
    ],
)
def test_wrong_usage_is_one_line_and_status_two(idle, args, cause):
    done = idle.run(*args.split(), status=2)
    [line] = done.stderr.splitlines()
    assert cause in line and not done.stdout


def test_the_last_node_option_wins_wherever_it_stands(running):
    n1, nobody = running[1].address, running[9].address
    for args in (
        ["--node", n1, "cluster", "info"],
        ["cluster", "--node", n1, "info"],
        ["--node", nobody, "cluster", "info", "--node", n1],
    ):
        assert running.json(*args, node=0)["node"]["name"] == "n1"


def test_a_closed_pipe_ends_a_command_in_silence(idle, tmp_path):
    story = Story(tmp_path, ["n0", "n1"])
    for _ in range(1000):
        story.leave("n1").join("n1")
    folder = story.write()["n0"]
    for form in ([], ["--json"]):
        process = idle.spawn("epoch", "list", "--dir", folder, *form)
        assert process.stdout.read(5)
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_full_disk_under_the_output_is_a_failure_with_a_sentence(running):
    with open("/dev/full", "w") as full:
        process = running.spawn("cluster", "info", stdout=full)
    assert process.stderr.read() == "Cannot use the input or output: No space left on device.\n"
    assert process.wait() == 1


def test_an_interrupt_ends_a_command_in_silence(running):
    # Tests that run in the background of a shell inherit an ignored SIGINT.
    process = running.spawn("epoch", "watch", program=["env", "--default-signal=INT", *SHEEPGROUP])
    assert "epoch 1" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.stderr.read().strip(), process.wait()) == ("", 130)


def test_cluster_info_imports_nothing_that_it_does_not_need(running):
    imports = running.run("cluster", "info", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "grpc" in imports
    assert not re.findall(r"\| +(rich|kazoo|prometheus_client|sheepgroup\.daemon)\b", imports)


def test_bash_completes_commands(idle):
    needs.program("bash")
    script = """eval "$(sheepgroup completion bash)"
        COMP_WORDS=(sheepgroup epoch ver); COMP_CWORD=2
        _sheepgroup_completion sheepgroup; echo "${COMPREPLY[@]}" """
    env = idle.env | {"PATH": f"{Path(sys.executable).parent}:{idle.env['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "verify\n"


def test_the_manual_has_every_command_and_option():
    reference = (DOCS / "commands.md").read_text()
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    for words, command in every_command():
        assert f"`{words}" in reference and command.help
        for option in command.params:
            assert isinstance(option, click.Argument) or any(
                spelling in manual for spelling in option.opts
            ), (words, option.opts)


@pytest.mark.parametrize("length", [0, 1, 600])
def test_a_long_json_list_is_the_ascii_of_a_short_one(capsys, length):
    values = [{"name": 'Köln "\x7f\x9b\n\u2028\U0001f411', "weight": 0.5}, {"name": "\x7f"}]
    values = (values * length)[:length]
    say_json_list(iter(values))
    assert capsys.readouterr().out == json.dumps(values) + "\n"
