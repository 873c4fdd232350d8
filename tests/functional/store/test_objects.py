"""What the client and the `object` commands do on a healthy cluster, which these tests share."""

import asyncio
import io
import itertools
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from zlib import crc32

import grpc
import pytest

from sheepgroup import errors
from sheepgroup.client.runner import run
from sheepgroup.client.store import ABSENT, Conflict, StoreClient
from sheepgroup.client.store.routes import Routes
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.rpc.channels import open_channel
from sheepgroup.rpc.credentials import Credentials, Role
from sheepgroup.rpc.keys import read_keys
from sheepgroup.rpc.store_pb2_grpc import StorePeerStub, StoreStub
from sheepgroup.store.service import PeerService, StoreService
from sheepgroup.store_protocol import BLOCK_BYTES, MAX_PAGE_OBJECTS, MAX_SMALL_BYTES
from sheepgroup.testing.cluster import Cluster, wait_until
from tests.functional.store.disks import LARGE, contents, files, folder, put_all


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("objects"), config="[store]\nupload_s = 5", timeout_s=20) as cluster:
        yield cluster.start(0, 1, 2).format()
        cluster.stop(0, 1, 2).check_logs()


@pytest.fixture(scope="module")
def store(shared):
    with StoreClient(shared[0].address, shared.credentials(), timeout=60) as client:
        yield client


def raw(shared, work, role=Role.NODE):
    """Gives `work` routes with a map, as a client of its own would have."""

    async def session():
        routes = Routes([shared[0].address], Credentials.issue(read_keys(shared.key_file), role), 30)
        try:
            await routes.refresh()
            return await work(routes)
        finally:
            await routes.close()

    return run(session())


def send(shared, write):
    return raw(shared, lambda routes: routes.do(write.key, wire.Request(write=write), 0, 30))


def upload(shared, *parts):
    async def work(routes):
        address = routes.primary(parts[0].key)
        return await routes.watched(address, routes.store(address).Upload(iter(parts)))

    return raw(shared, work)


def part(data, **fields):
    return wire.UploadPart(key="raw", chunk=wire.Chunk(data=data, crc32=crc32(data)), **fields)


@pytest.mark.parametrize(
    "size", [0, 1, MAX_SMALL_BYTES, MAX_SMALL_BYTES + 1, BLOCK_BYTES, 4 * BLOCK_BYTES, 9 * BLOCK_BYTES + 1]
)
def test_an_object_of_any_size_comes_back_as_it_went_in(store, size):
    data = contents("any", size)
    written = store.put("sized", data)
    assert store.get_with_info("sized") == (data, written)
    assert (written.size, written.crc32, store.stat("sized")) == (size, crc32(data), written)


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_range_is_cut_short_at_the_end_of_the_object(store, size):
    store.put("ranged", data := contents("ranged", size))
    for offset, length in itertools.product(
        (0, 7, BLOCK_BYTES, size - 1, size, 1 << 70), (None, 0, 9, BLOCK_BYTES, size)
    ):
        assert store.get("ranged", offset=offset, length=length) == data[offset:][:length]


def test_a_deleted_object_is_not_found(store):
    store.put("gone", b"x")
    store.delete("gone")
    for call in (store.get, store.stat, store.delete):
        with pytest.raises(errors.NotFound):
            call("gone")


def test_a_conditional_write_changes_only_the_version_that_it_names(store):
    first = store.put("guarded", b"1", if_version=ABSENT)
    second = store.put("guarded", b"2", if_version=first.version)
    for attempt in (
        lambda: store.put("guarded", b"3", if_version=ABSENT),
        lambda: store.put("guarded", bytes(LARGE), if_version=first.version),
        lambda: store.delete("guarded", if_version=first.version),
    ):
        with pytest.raises(Conflict, match=second.version):
            attempt()
    assert store.get("guarded") == b"2" and second.version > first.version
    store.delete("guarded", if_version=second.version)
    assert store.put("guarded", b"4", if_version=ABSENT).version > second.version


def test_racing_increments_are_all_counted(store):
    def increment(_):
        while True:
            data, info = store.get_with_info("counter")
            try:
                return store.put("counter", b"%d" % (int(data) + 1), if_version=info.version)
            except Conflict:
                continue

    store.put("counter", b"0")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, range(40)))
    assert store.get("counter") == b"40"


def test_a_write_that_is_sent_again_is_not_applied_again(shared, store):
    write = wire.Write(key="once", id=os.urandom(16), data=b"first", crc32=crc32(b"first"))
    first = send(shared, write)
    store.put("once", b"second")
    write.retry_after = bytes(12)
    assert send(shared, write).object.version == first.object.version
    for _ in range(20):
        store.put("once", b"last")
    assert send(shared, write).object.version == first.object.version
    assert store.get("once") == b"last"


def test_any_text_is_a_key_and_listings_are_in_the_order_of_its_bytes(store):
    odd = [
        "../../x",
        "/",
        "a\0",
        "a\0b",
        "a",
        "a\n",
        "%",
        "_",
        "'; DROP TABLE objects; --",
        "é",
        "\uffff",
        "🐑",
        "k" * 1020,
    ]
    put_all(store, {f"odd/{key}": key.encode() for key in odd} | {"odd": b"", "odd0": b""})
    keys = sorted((f"odd/{key}" for key in odd), key=str.encode)
    assert [info.key for info in store.list("odd/")] == keys
    assert [store.get(key) for key in keys] == [key[4:].encode() for key in keys]
    assert [info.key for info in store.list("odd/a\0")] == ["odd/a\0", "odd/a\0b"]


def test_pages_skip_and_repeat_nothing(store):
    keys = sorted(put_all(store, {f"paged/{number}": b"" for number in range(1200)}))
    for key in keys[100:180]:
        store.delete(key)
    del keys[100:180]
    listed, after = [], ""
    while (page := store.list_page("paged/", after=after, limit=37)).next_after:
        assert len(page.objects) <= 37
        listed, after = listed + list(page.objects), page.next_after
    assert (
        [info.key for info in [*listed, *page.objects]] == keys == [info.key for info in store.list("paged/")]
    )


@pytest.mark.parametrize(
    "key", ["", "k" * 1025, "é" * 513, "\udcff"], ids=["empty", "long", "long in bytes", "not text"]
)
def test_a_key_past_the_limits_is_refused(store, key):
    with pytest.raises(errors.InvalidInput):
        store.put(key, b"x")


def test_the_node_checks_what_a_client_sends(shared, store):
    good = {"key": "raw", "id": bytes(16)}
    cases = [
        (wire.Write(key="k" * 1025, id=bytes(16)), wire.FAILURE_INVALID),
        (wire.Write(key="raw"), wire.FAILURE_INVALID),
        (wire.Write(**good, if_version="7"), wire.FAILURE_INVALID),
        (wire.Write(**good, data=bytes(MAX_SMALL_BYTES + 1)), wire.FAILURE_INVALID),
        (wire.Write(**good, data=b"x", crc32=1), wire.FAILURE_DAMAGED),
        (wire.Write(**good, file=wire.File(name=b"../x", size=9)), wire.FAILURE_INVALID),
        (wire.Write(**good, file=wire.File(name=bytes(16), size=9)), wire.FAILURE_DAMAGED),
    ]
    assert [send(shared, write).failure for write, _ in cases] == [failure for _, failure in cases]
    with pytest.raises(errors.Damaged):
        upload(shared, wire.UploadPart(key="raw", chunk=wire.Chunk(data=b"x", crc32=1), last=True))
    with pytest.raises(errors.InvalidInput, match="exactly"):
        upload(shared, part(b"short"), part(b"", last=True))
    with pytest.raises(errors.InvalidInput, match="before its last part"):
        upload(shared, part(bytes(BLOCK_BYTES)))
    with pytest.raises(errors.NotFound):
        store.stat("raw")


def test_nothing_is_left_of_replaced_failed_or_unclaimed_uploads(shared, store):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 20 * BLOCK_BYTES:
                raise OSError("the source broke")
            return super().read(size)

    def everything():
        return {path for n in range(3) for path in (*files(shared, n), *folder(shared, n).glob("incoming/*"))}

    before = everything()
    store.put("replaced", bytes(LARGE))
    store.put("replaced", b"small")
    with pytest.raises(OSError, match="the source broke"):
        store.put_from("replaced", Failing(bytes(30 * BLOCK_BYTES)))
    upload(shared, part(b"never claimed", last=True))
    assert everything() - before
    wait_until(lambda: everything() <= before, "the files to go")
    assert store.get("replaced") == b"small"


def test_a_reader_may_not_write_and_no_exported_role_may_pose_as_a_node(shared, store):
    store.put("readable", b"x")
    with StoreClient(shared[0].address, Credentials.issue(read_keys(shared.key_file), Role.READER)) as reader:
        assert reader.get("readable") == b"x"
        for attempt in (
            lambda: reader.put("k", b""),
            lambda: reader.put("k", bytes(LARGE)),
            lambda: reader.delete("readable"),
            reader.check,
        ):
            with pytest.raises(errors.Denied):
                attempt()

    async def exchange(routes):
        async with open_channel(routes.stores[0], routes.credentials) as channel:
            return await StorePeerStub(channel).Exchange(iter([])).code()

    assert raw(shared, exchange, Role.ADMIN) == grpc.StatusCode.PERMISSION_DENIED
    for name, service in (("Store", StoreService), ("StorePeer", PeerService)):
        assert all(
            getattr(service, method.name).role for method in wire.DESCRIPTOR.services_by_name[name].methods
        )


def test_a_stream_that_is_closed_for_sending_still_gets_its_replies(shared):
    async def work(routes):
        request = wire.Request(tag=5, fence=routes.map.fence, get=wire.Get(key="nothing"))
        async with (
            open_channel(routes.primary("nothing"), routes.credentials) as channel,
            asyncio.timeout(30),
        ):
            call = StoreStub(channel).Do(iter([wire.Requests(requests=[request])]))
            return [(reply.tag, reply.failure) async for batch in call for reply in batch.replies]

    assert raw(shared, work) == [(5, wire.FAILURE_NOT_FOUND)]


def test_the_commands_put_get_list_and_delete(shared, tmp_path):
    data = contents("piped", LARGE)
    shared.run("object", "put", "cli/a\x1b[2J", "-", input=data, text=False)
    assert shared.run("object", "get", "cli/a\x1b[2J", text=False, node=1).stdout == data
    assert shared.run("object", "list", "cli/").stdout == "cli/a\\x1b[2J\n"
    (listed,) = shared.json("object", "list", "cli/")
    shared.run("object", "get", listed["key"], tmp_path / "part", "--offset", 5, "--length", 10)
    assert (tmp_path / "part").read_bytes() == data[5:15]
    assert [copy["state"] for copy in shared.json("object", "locate", listed["key"])["copies"]] == [
        "current"
    ] * 3
    assert (
        "left as it is"
        in shared.run("object", "put", listed["key"], tmp_path / "part", "--if-absent", status=1).stderr
    )
    shared.run("object", "delete", listed["key"], "--if-version", listed["version"])
    assert "no object" in shared.run("object", "get", listed["key"], tmp_path / "part", status=4).stderr
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("part", data[5:15])]


def test_a_listing_starts_after_a_key_and_stops_at_its_limit_across_pages(shared, store):
    keys = [f"limited/{number:04}" for number in range(MAX_PAGE_OBJECTS + 20)]
    put_all(store, dict.fromkeys(keys, b""))
    for limit in (1, MAX_PAGE_OBJECTS, MAX_PAGE_OBJECTS + 5, 2**70):
        wanted, words = keys[4:][:limit], ("object", "list", "limited/", "--after", keys[3], "--limit", limit)
        assert [info.key for info in store.list("limited/", after=keys[3], limit=limit)] == wanted
        assert [info["key"] for info in shared.json(*words)] == wanted
    assert shared.run(*words).stdout.split() == wanted
    assert shared.json("object", "list", "limited/", "--after", keys[-1]) == []


def test_bad_input_to_the_commands_gets_one_sentence(shared, tmp_path):
    for arguments, status, words in [
        (("put", "k", tmp_path / "absent"), 1, "No such file"),
        (("put", "k", tmp_path), 2, "--recursive"),
        (("get", "k", tmp_path / "absent" / "file"), 1, "No such file"),
        (("delete", "k", "--if-version", "7"), 2, "24 hex digits"),
    ]:
        said = shared.run("object", *arguments, status=status).stderr
        assert words in said and said.count("\n") == 1


def test_an_interrupted_put_ends_at_once_and_stores_nothing(shared, store):
    process = shared.spawn("object", "put", "interrupted", "-", stdin=subprocess.PIPE, text=False)
    process.stdin.write(bytes(8 * BLOCK_BYTES))
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and not process.stderr.read()
    with pytest.raises(errors.NotFound):
        store.stat("interrupted")


def test_a_folder_goes_in_and_comes_out(shared, tmp_path):
    tree = {"a": b"", "sub/b c": b"x", "sub/deep/é": contents("tree", LARGE)}
    for name, data in tree.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    assert shared.json("object", "put", "-r", "tree", tmp_path / "in")["objects"] == 3
    shared.run("object", "get", "-r", "tree", out := tmp_path / "out")
    assert {
        str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()
    } == tree


def test_no_key_leads_out_of_the_folder_that_it_is_fetched_into(shared, store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (out := tmp_path / "out").mkdir()
    (out / "link").symlink_to(outside)
    unsafe = ["../outside/x", f"{outside}/x", "a/../../outside/x", "link/x", "a//b", "a/", "nul\0", "n" * 300]
    put_all(store, {f"evil/{key}": b"x" for key in [*unsafe, "fine"]})
    assert len(shared.json("object", "get", "-r", "evil", out, status=1)["skipped"]) == len(unsafe)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [out / "fine"]
