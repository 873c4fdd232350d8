"""Data follows the members: as they come, go, and are given up."""

import asyncio
import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from unittest.mock import ANY

import pytest

from sheepgroup import errors
from sheepgroup.store.copy_marker import CopyMarker
from sheepgroup.store.disk import Disk
from sheepgroup.store.options import StoreOptions
from sheepgroup.store_protocol import BLOCK_BYTES
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import contents, files, folder, put_all, read_all, recovered, sample, served


def test_what_only_an_absent_node_has_is_unavailable_until_it_is_given_up(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1).format(copies=1))
    objects = put_all(store, sample("old"))
    there = [key for key in objects if store.locate(key).copies[0].name == "n1"]
    # Terms in which no set could have peered hold nothing up later.
    served(cluster.kill(1).start(2), store)
    health = served(cluster.stop(2), store)
    assert "n1" in [node.name for node in health.waits_for]
    for attempt in (lambda: store.get(there[0]), lambda: store.put(there[0], b""), lambda: read_all(store)):
        with pytest.raises(errors.Unavailable, match="waits for"):
            attempt()
    cluster.start(1)
    assert all(store.get(key) == objects[key] for key in there)

    recovered(cluster.start(2), store)
    lost = [key for key in objects if store.locate(key).copies[0].name == "n1"]
    term = cluster.kill(1).wait_running().info().term
    shown = cluster.json("node", "remove", "n1", status=1)
    assert shown["lost_shards"] == served(cluster, store).unavailable > 0 and cluster.info().term == term
    assert cluster.json("node", "remove", "n1", "--force")["removed"]
    assert "then n1 removed for good" in cluster.run("epoch", "list").stdout.splitlines()[-1]
    kept = {key: data for key, data in objects.items() if key not in lost}
    assert read_all(store) == kept

    kept |= put_all(store, {lost[0]: b"newer"})
    recovered(cluster.start(1), store)
    assert read_all(store) == kept, "the node that was given up brings nothing back"
    assert list(folder(cluster, 1).glob("removed-*/store.db"))
    with closing(Disk(folder(cluster.kill(1), 1), StoreOptions())) as disk:
        assert CopyMarker(disk).is_original(), "a crash does not make its new store pass for a copy"


def test_a_live_node_is_emptied_before_it_is_removed(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1).format(copies=2))
    objects = put_all(store, sample("old"))
    assert "Add a node first" in cluster.run("node", "remove", "n1", status=1).stderr
    assert "never had" in cluster.run("node", "remove", "n9", status=1).stderr
    assert cluster.start(2).json("node", "remove", "n1")["lost_shards"] == 0
    cluster.wait_exit(1)
    assert read_all(connect(cluster.kill(0).wait_running(), 2)) == objects


def test_health_and_the_dry_run_of_a_forced_start_know_what_the_store_lacks(make_cluster, connect):
    cluster = make_cluster()
    put_all(connect(cluster.start(0, 1, 2).format(copies=3)), sample("old", small=8, large=0))
    cluster.run("cluster", "wait", "--recovered")
    assert cluster.json("cluster", "health") == {"health": "ok", "troubles": [], "recovered": True}
    assert cluster.client().can_stop("n2").can_stop

    cluster.stop(2).wait_running()
    info = cluster.json("cluster", "info")
    assert {"code": "too-few-zones", "node": "n2", "text": ANY} in info["troubles"]
    assert not cluster.json("node", "can-stop", "n1", status=1)["can_stop"]
    assert "n2" in cluster.run("cluster", "wait", "--recovered", "--timeout", 0, status=1).stderr

    shown = cluster.crash().start(0).json("cluster", "recover")
    assert shown["data"] == "unavailable" and shown["unavailable_shards"] > 0
    cluster.recover().wait_log(0, "Trouble data-unavailable")
    assert cluster.run("cluster", "info").stdout.startswith("RUNNING: Health is unavailable. ")


def test_copies_go_to_different_zones_and_none_to_a_witness(make_cluster, connect):
    cluster = make_cluster()
    cluster[0].store = False
    for number, zone in ((1, "east"), (2, "east"), (3, "west")):
        cluster[number].args = ["--zone", zone]
    store = connect(cluster.start(0, 1, 2, 3).format())
    objects = put_all(store, sample("old", large=0))
    sets = {frozenset(copy.name for copy in store.locate(key).copies) for key in objects}
    assert sets == {frozenset(("n1", "n3")), frozenset(("n2", "n3"))}


def test_large_transfers_outlive_the_node_that_they_began_with(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2).format(copies=3))
    data, victims = contents("large", 160 * BLOCK_BYTES), []

    def kill_once(number):
        if not victims:
            victims.append(number)
            cluster.kill(number)

    class Source(io.BytesIO):
        def read(self, size):
            if self.tell() > 100 * BLOCK_BYTES:
                kill_once(primary)
            return super().read(size)

    class Sink(io.BytesIO):
        def write(self, chunk):
            kill_once(primary)
            return super().write(chunk)

    primary = int(store.locate("key").copies[0].name[1:])
    store.put_from("key", Source(data))
    assert list(folder(cluster, primary).glob("incoming/*"))
    recovered(cluster.start(victims.pop()), store)
    assert not list(folder(cluster, primary).glob("incoming/*"))
    wait_until(lambda: [len(files(cluster, number)) for number in range(3)] == [1, 1, 1], "one copy a node")
    store.get_into("key", sink := Sink())
    assert victims and sink.getvalue() == data


def test_a_node_that_came_back_as_a_witness_is_not_removed_with_its_data(make_cluster, connect):
    cluster = make_cluster()
    cluster.start(0, 1).format(copies=1)
    served(cluster, connect(cluster))
    cluster.stop(1)[1].store = False
    shown = cluster.start(1).json("node", "remove", "n1", status=1)
    assert shown["lost_shards"] and not shown["removed"]


def test_an_upload_that_was_lost_before_its_put_is_sent_again(make_cluster, connect):
    cluster = make_cluster()
    store, uploads = connect(cluster.start(0).format()), []
    upload = store.inner._upload

    async def upload_and_restart(*arguments):
        uploads.append(await upload(*arguments))
        if len(uploads) == 1:
            await asyncio.wrap_future(threads.submit(lambda: cluster.kill(0).start(0)))
        return uploads[-1]

    store.inner._upload = upload_and_restart
    with ThreadPoolExecutor(1) as threads:
        store.put("key", data := contents("key", 3 * BLOCK_BYTES))
    assert len(uploads) == 2 and store.get("key") == data


def test_the_api_gives_up_no_data_without_force(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1).format(copies=1))
    objects, node_id = put_all(store, sample("old")), cluster.client(1).info().node.id
    cluster.stop(1).wait_running()
    with pytest.raises(errors.WrongState, match="force"):
        cluster.client().remove_node(node_id)
    cluster.start(1)
    with suppress(errors.WrongState):
        cluster.client().remove_node(node_id)
    assert read_all(store) == objects


def test_a_name_that_fits_a_wiped_node_and_its_replacement_is_refused(make_cluster, connect):
    cluster = make_cluster()
    old_id = cluster.start(0, 1, 2).format(copies=2).client(2).info().node.id
    shutil.rmtree(cluster.stop(2)[2].dir)
    new_id = cluster.start(2).client(2).info().node.id
    listed = {node["id"]: node["state"] for node in cluster.json("node", "list") if node["name"] == "n2"}
    assert listed == {old_id: "replaced", new_id: "running"}
    for text in (cluster.run("node", "list").stdout, cluster.run("node", "remove", "n2", status=2).stderr):
        assert old_id in text and new_id in text
    assert cluster.client(2).info().node.weight == 1
    assert cluster.json("node", "remove", old_id, "--force")["removed"]
    assert [node["id"] for node in cluster.json("node", "list") if node["name"] == "n2"] == [new_id]
