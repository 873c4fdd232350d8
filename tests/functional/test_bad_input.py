"""Bad input gets one sentence that names the cause, the right exit status, and loses nothing."""

import os
import socket
import struct

import pytest

from sheepgroup.rpc.keys import ensure_keys
from sheepgroup.testing import needs
from tests.functional.checks import exits_with, files_in, one_sentence

pytestmark = [pytest.mark.drivers("local"), pytest.mark.cluster(store=False)]


def fails_to_serve(cluster, number, status=1):
    said = exits_with(cluster, number, status)
    assert len(said.splitlines()) == 1, said
    return said


def test_a_port_in_use(cluster):
    cluster.start(0).format()
    cluster[1].port = cluster[0].port
    said = fails_to_serve(cluster, 1)
    assert cluster[0].address in said
    assert "in use" in said
    assert cluster.wait_running().info().term == 1


@pytest.mark.drivers("knet")
def test_a_udp_port_in_use(cluster):
    with socket.socket(type=socket.SOCK_DGRAM) as squatter:
        squatter.bind((cluster[0].host, cluster[0].port))
        said = fails_to_serve(cluster, 0)
    assert str(cluster[0].port) in said
    assert "in use" in said


@pytest.mark.cluster(store=True)
def test_a_storage_port_in_use(cluster):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        cluster[0].args = ["--store-listen", address]
        assert address in exits_with(cluster, 0, 1)


def test_a_directory_in_use(cluster):
    cluster.start(0).format()
    cluster[1].dir = cluster[0].dir
    assert f"{cluster[0].dir} is in use" in fails_to_serve(cluster, 1)
    assert "in use" in one_sentence(cluster.run("node", "reset", "--dir", cluster[0].dir, status=1))
    assert cluster.stop(0).start(0).info().status == "running"


def test_a_directory_that_cannot_be_written(cluster):
    cluster[0].dir.mkdir(mode=0o500)
    if os.geteuid() == 0:
        needs.program("setpriv", "util-linux")
        cluster[0].prefix = ["setpriv", "--bounding-set=-dac_override"]
    assert f"{cluster[0].dir}: Permission denied" in fails_to_serve(cluster, 0)


def test_a_file_in_place_of_the_directory(cluster):
    cluster[0].dir.write_text("mine")
    assert "Not a directory" in fails_to_serve(cluster, 0)
    assert cluster[0].dir.read_text() == "mine"


def test_a_directory_of_someone_else(cluster):
    folder = cluster[0].dir
    folder.mkdir()
    (folder / "thesis.tex").write_text("the only copy")
    files = files_in(folder)
    assert "not a Sheepgroup node" in fails_to_serve(cluster, 0)
    assert "not a Sheepgroup node" in one_sentence(cluster.run("node", "reset", "--dir", folder, status=1))
    assert files_in(folder) == files


@pytest.mark.parametrize("name", ["identity", "epochs"])
def test_a_directory_of_a_newer_format(cluster, name):
    folder = cluster.start(0).format().stop(0)[0].dir
    with (folder / name).open("r+b") as file:
        file.seek(12)
        file.write(struct.pack("<HH", 99, 99 ^ 0xFFFF))
    files = files_in(folder)
    assert "upgrade" in fails_to_serve(cluster, 0)
    assert files_in(folder) == files


def test_a_command_with_a_wrong_missing_or_malformed_key(cluster):
    cluster.start(0).format()
    ensure_keys(cluster.folder / "wrong")
    (cluster.folder / "malformed").write_text("hunter2\n")
    for name, words in [
        ("wrong", "another cluster key"),
        ("missing", "no cluster key"),
        ("malformed", "hex"),
    ]:
        env = {"SHEEPGROUP_KEY_FILE": str(cluster.folder / name)}
        assert words in one_sentence(cluster.run("cluster", "shutdown", env=env, status=1))
    assert not (cluster.folder / "missing").exists()
    assert cluster.info().status == "running"


@pytest.mark.drivers("local", "zookeeper", "knet")
def test_a_node_with_a_wrong_key_does_not_join_and_says_so(cluster):
    cluster.start(0).format()
    ensure_keys(cluster.folder / "wrong")
    cluster[1].env["SHEEPGROUP_KEY_FILE"] = str(cluster.folder / "wrong")
    info = cluster.launch(1).wait_log(1, " key").wait_running(0).info(0)
    assert (info.term, info.present) == (1, ["n0"])


@pytest.mark.parametrize("spec", ["local", "nfs:/srv", "knet:{}x", "knet:{}0", "zookeeper:{}"])
def test_a_malformed_driver_spec(cluster, spec):
    cluster[0].spec = spec = spec.format(cluster[0].address)
    assert spec.rpartition(":")[2] in fails_to_serve(cluster, 0, status=2)
    assert not cluster[0].dir.exists()


@pytest.mark.parametrize(
    ("args", "word"),
    [
        (["--listen", "127.0.0.1"], "HOST:PORT"),
        (["--timeout", "0"], "timeout"),
        (["--timeout", "nan"], "timeout"),
        (["--zone", "z" * 256], "255"),
        (["--name", ""], "empty"),
        (["--attach", "--no-store"], "--attach"),
    ],
    ids=["address", "no-timeout", "nan-timeout", "long-zone", "empty-name", "two-stores"],
)
def test_a_bad_option(cluster, args, word):
    cluster[0].args = args
    assert word in exits_with(cluster, 0, 2).splitlines()[-1]
    assert not cluster[0].dir.exists()


@pytest.mark.parametrize(("config", "word"), [("timeout =", "n0.toml"), ("timeuot = 3", "timeuot")])
def test_a_bad_configuration_file(cluster, config, word):
    cluster[0].config = config
    assert word in fails_to_serve(cluster, 0, status=2)


def test_a_second_format(cluster):
    history = cluster.start(0, 1).format().history()
    assert "already" in one_sentence(cluster.run("cluster", "format", status=1))
    cluster.crash().start(0)
    assert "already" in one_sentence(cluster.run("cluster", "format", status=1))
    assert cluster.history() == history


@pytest.mark.parametrize(
    "command", ["cluster info", "epoch watch", "object get key", "lock run name -- true"]
)
def test_a_node_that_is_not_there(cluster, command):
    assert cluster[0].address in one_sentence(cluster.run(*command.split(), status=1))
