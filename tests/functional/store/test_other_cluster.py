"""Two clusters may share a key, and a node of one may come to listen where a node of the other did."""

import io

import pytest

from sheepgroup import errors
from tests.functional.store.disks import LARGE, files


def test_a_client_takes_no_answer_from_another_cluster(make_cluster, connect):
    ours, theirs = make_cluster(), make_cluster()
    theirs.key_file.write_bytes(ours.key_file.read_bytes())
    ours[0].store = False
    ours[1].args = theirs[0].args = ["--store-listen", f"127.0.0.1:{ours.ports.reserve()}"]
    store = connect(ours.start(0, 1).format(), timeout=1)
    ours.objects().put("key", b"ours")
    assert store.get("key") == b"ours"
    ours.crash()
    theirs.start(0).format().objects().put("key", b"theirs")
    ours.start(0)

    answered = []
    for name, call in {
        "get": lambda: store.get("key"),
        "stale": lambda: store.get_into("key", io.BytesIO(), stale=True),
        "stale, by a new client": lambda: connect(ours).get_into("key", io.BytesIO(), stale=True),
        "list": store.list_page,
        "locate": lambda: store.locate("key"),
        "health": store.health,
        "check": store.check,
        "put": lambda: store.put("key", b"astray"),
        "upload": lambda: store.put("key", bytes(LARGE)),
    }.items():
        try:
            call()
            answered.append(name)
        except errors.Unavailable:
            pass
    assert answered == []
    assert theirs.objects().get("key") == b"theirs" and not files(theirs, 0)

    # The client's own node has now given its address to the other cluster too.
    ours.stop(0)
    theirs[1].port = ours[0].port
    theirs.start(1).wait_running()
    with pytest.raises(errors.Unavailable, match="another cluster"):
        store.get_into("key", io.BytesIO(), stale=True)
