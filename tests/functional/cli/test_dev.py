import socket

from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import families
from tests.functional.cli.test_lock_run import alive


def start_dev(cluster, *args, **options):
    process = cluster.spawn("dev", "--listen", cluster[0].address, *args, **options)
    assert "running" in process.stdout.readline(), process.stderr.read()
    return process


def test_dev_keeps_its_data_and_its_epoch_from_one_run_to_the_next(idle, tmp_path):
    dev = start_dev(idle, "--nodes", 2, "--dir", tmp_path)
    idle.run("object", "put", "greeting", "-", input="hello")
    dev.terminate()
    assert dev.wait() == 0

    dev = start_dev(idle, "--nodes", 1, "--dir", tmp_path)
    assert (idle.info(0).epoch, idle.info(0).members) == (1, ["n0", "n1"])
    assert idle.run("object", "get", "greeting").stdout == "hello"
    processes = families(dev)
    dev.kill()
    wait_until(lambda: not any(map(alive, processes)), "the nodes to end with dev")


def test_dev_ends_with_its_cluster_and_deletes_a_temporary_directory(idle, tmp_path):
    dev = start_dev(idle, "--nodes", 1, env={"TMPDIR": str(tmp_path)})
    assert list(tmp_path.iterdir())
    idle.run("cluster", "shutdown")
    assert dev.wait() == 0 and not list(tmp_path.iterdir())


def test_dev_says_why_it_cannot_start(idle, tmp_path):
    with socket.create_server(("127.0.0.1", idle[0].port)):
        assert "in use" in idle.run("dev", "--listen", idle[0].address, status=1).stderr
    (tmp_path / "n0").mkdir()
    (tmp_path / "n0" / "letter").write_text("mine")
    failed = idle.run("dev", "--nodes", 1, "--dir", tmp_path, "--listen", idle[0].address, status=1)
    assert "n0 did not start" in failed.stderr and "not a Sheepgroup node" in failed.stderr
