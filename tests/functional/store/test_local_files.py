"""The client's own end of a transfer: pipes, files that change, modes, links and power cuts."""

import fcntl
import hashlib
import json
import os
import select
import stat
import struct
import subprocess
import tempfile
import termios
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sheepgroup import errors
from sheepgroup.client.runner import run
from sheepgroup.client.store.folders import get_folder, put_folder
from sheepgroup.store_protocol import BLOCK_BYTES
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import SHEEPGROUP, Cluster, wait_until
from tests.functional.store.disks import LARGE, contents, put_all

DATA = contents("local", LARGE)
ACL = "system.posix_acl_access"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("local"), timeout_s=20) as cluster:
        cluster.start(0).format()
        put_all(cluster.objects(), {"tree/large": DATA, "tree/sub/small": b"small"})
        yield cluster
        cluster.stop(0).check_logs()


@pytest.fixture
def store(shared, connect):
    return connect(shared)


def unread(pipe):
    return struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]


def small_pipe():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    return reading, writing


def sip(pipe):
    """Reads so little at a time that the writer keeps finding the pipe full."""
    with open(pipe, "rb", buffering=0) as file:
        return b"".join(iter(lambda: file.read(64), b""))


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def test_a_put_waits_for_the_end_of_a_non_blocking_pipe(shared, store):
    reading, writing = small_pipe()
    os.set_blocking(reading, False)
    process = shared.spawn("object", "put", "piped", "-", stdin=reading)
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe:
        for _ in range(10):
            pipe.write(b"drop")
            wait_until(lambda: not unread(pipe), "the command to read")
        pipe.write(DATA)
    assert process.wait(60) == 0 and store.get("piped") == b"drop" * 10 + DATA


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_all_output_gets_through_a_non_blocking_pipe(shared, store, unbuffered):
    def printed(*words, stream="stdout", status=0):
        reading, writing = small_pipe()
        os.set_blocking(writing, False)
        process = shared.spawn(*words, env={"PYTHONUNBUFFERED": unbuffered}, **{stream: writing})
        os.close(writing)
        output = sip(reading)
        assert process.wait(60) == status
        return output

    keys = sorted(put_all(store, {f"long/{number:01000}": b"" for number in range(40)}))
    assert printed("object", "get", "tree/large") == DATA
    assert printed("object", "list", "long/").decode().split() == keys
    assert [info["key"] for info in json.loads(printed("object", "list", "long/", "--json"))] == keys
    assert b"x" * 50_000 in printed("x" * 50_000, stream="stderr", status=2)


@pytest.mark.parametrize("buffering", [0, -1])
def test_the_client_waits_for_a_non_blocking_file(store, buffering):
    reading, writing = small_pipe()
    os.set_blocking(writing, False)
    with ThreadPoolExecutor() as threads:
        output = threads.submit(sip, reading)
        with open(writing, "wb", buffering=buffering) as sink:
            store.get_into("tree/large", sink)
        assert output.result() == DATA
        reading, writing = small_pipe()
        os.set_blocking(reading, False)
        with open(reading, "rb", buffering=buffering) as source:
            put = threads.submit(store.put_from, "trickled", source)
            with open(writing, "wb", buffering=0) as pipe:
                for _ in range(10):
                    pipe.write(b"drop")
                    wait_until(lambda: put.done() or not select.select([source], [], [], 0)[0], "a read")
            assert put.result().size == 40


def test_a_sink_whose_write_returns_nothing_gets_each_byte_once(store):
    digest = hashlib.sha256()
    store.get_into("tree/large", SimpleNamespace(write=digest.update))
    assert digest.digest() == hashlib.sha256(DATA).digest()


@pytest.mark.parametrize("change", ["overwritten", "cut short", "extended"])
def test_a_file_that_changes_while_it_is_put_is_not_stored(store, tmp_path, change):
    def meddle(done, _):
        if done == BLOCK_BYTES:
            with path.open({"overwritten": "r+b", "cut short": "wb", "extended": "ab"}[change]) as file:
                file.write(b"new")

    (path := tmp_path / "file").write_bytes(DATA)
    store.put("changing/file", b"old")
    with path.open("rb") as file, pytest.raises(errors.SheepgroupError, match="changed while it was read"):
        store.put_from("changing/file", file, progress=meddle)
    path.write_bytes(DATA)
    (skipped,) = run(put_folder(store.inner, "changing", tmp_path, meddle)).skipped
    assert str(path) in skipped and store.get("changing/file") == b"old"


def test_a_file_that_is_replaced_or_was_not_flushed_has_not_changed(store, tmp_path):
    (path := tmp_path / "file").write_bytes(DATA)
    with path.open("rb") as file:
        store.put_from("steady", file, progress=lambda *_: path.unlink(missing_ok=True))
    assert store.get("steady") == DATA
    with tempfile.TemporaryFile() as file:
        file.write(b"unflushed")
        assert store.put_from("steady", file).size == 0


@pytest.mark.parametrize("swapped", ["files", "folder"])
def test_a_link_that_appears_during_a_put_is_not_followed(store, tmp_path, swapped):
    def swap(*_):
        if not (tmp_path / "away").exists():
            inside.rename(tmp_path / "away")
            if swapped == "folder":
                inside.symlink_to(secret)
                return
            inside.mkdir()
            for file in secret.iterdir():
                (inside / file.name).symlink_to(file)

    inside, secret = tmp_path / "in" / "sub", tmp_path / "secret"
    for folder, data in ((inside, b""), (secret, b"secret")):
        folder.mkdir(parents=True)
        for number in range(120):
            (folder / str(number)).write_bytes(data)
    copied = run(put_folder(store.inner, swapped, inside.parent, swap))
    assert copied.size == 0 and copied.skipped and copied.objects + len(copied.skipped) == 120


def test_an_object_that_grows_after_it_is_listed_is_fetched_whole(shared, store, tmp_path):
    def grow(*_):
        if not grown:
            grown.append(shared.run("object", "put", "grown/last", "-", input=DATA, text=False))

    grown = []
    put_all(store, {f"grown/{name}": b"" for name in [*range(120), "last"]})
    run(get_folder(store.inner, "grown", tmp_path, grow))
    assert (tmp_path / "last").read_bytes() == DATA


def test_a_fetched_folder_is_private_and_a_single_file_follows_the_umask(shared, tmp_path):
    shared.run("object", "get", "-r", "tree", out := tmp_path / "out", umask=0)
    assert [mode(out / name) for name in ("", "sub", "sub/small", "large")] == [0o700, 0o700, 0o600, 0o600]
    shared.run("object", "get", "tree/sub/small", tmp_path / "one", umask=0o027)
    assert mode(tmp_path / "one") == 0o640


def test_a_link_in_a_folder_is_replaced_and_lends_no_mode(shared, tmp_path):
    (target := tmp_path / "target").touch()
    target.chmod(0o666)
    (tmp_path / "small").symlink_to(target)
    shared.run("object", "get", "-r", "tree/sub", tmp_path)
    assert (mode(tmp_path / "small"), target.read_bytes()) == (0o600, b"")


def acl_that_lets_read(user):
    """As Linux stores it. The entries are for the owner, that user, the group, the mask and the others."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def test_a_replaced_file_keeps_its_owner_group_mode_and_acl(shared, tmp_path):
    def access(path):
        acl = ACL in os.listxattr(path) and os.getxattr(path, ACL)
        return path.stat().st_uid, path.stat().st_gid, mode(path), acl

    needs.root()
    (tmp_path / "sub").mkdir()
    for path in (paths := [tmp_path / "large", tmp_path / "sub/small"]):
        path.touch(0o640)
        os.chown(path, 1234, 4321)
    os.setxattr(paths[1], ACL, acl_that_lets_read(77))
    os.setxattr(tmp_path, "system.posix_acl_default", acl_that_lets_read(88))
    before = list(map(access, paths))
    shared.run("object", "get", "-r", "tree", tmp_path)
    assert list(map(access, paths)) == before and paths[0].read_bytes() == DATA


def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(shared, tmp_path):
    needs.root()
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, 1234, 4321)
    without_chown = ["setpriv", "--bounding-set=-chown", "--inh-caps=-chown", *SHEEPGROUP]
    shared.run("object", "get", "tree/sub/small", path, program=without_chown)
    assert (path.stat().st_gid, mode(path), path.read_bytes()) == (os.getegid(), 0o600, b"small")


def test_what_was_fetched_survives_a_power_cut(shared, tmp_path):
    needs.namespaces()
    needs.program("mkfs.ext4", "e2fsprogs")
    needs.require(subprocess.run(["losetup", "-f"], capture_output=True).stdout, "needs a loop device")
    # A copy of the image has what reached the disk, and nothing of what is only in the page cache.
    script = """
        cut() { cp image copy; mount -o loop copy after; cp -r "after/$1" . || true; umount after; }
        mkdir disk after; truncate -s 16m image; mkfs.ext4 -q image
        mount -o loop,commit=600,noauto_da_alloc image disk
        echo old >disk/one; sync -f disk
        "$@" object get tree/large disk/one; cut one
        "$@" object get -r tree disk/new/out; cut new
        "$@" object get tree/large >disk/redirected; cut redirected
    """
    shared.run(*SHEEPGROUP, program=["unshare", "--mount", "sh", "-ec", script, "sh"], cwd=tmp_path)
    wanted = {"one": DATA, "new/out/large": DATA, "new/out/sub/small": b"small", "redirected": DATA}
    paths = {tmp_path / name: data for name, data in wanted.items()}
    assert [path for path, data in paths.items() if not path.exists() or path.read_bytes() != data] == []


def test_no_two_keys_print_alike(shared, store):
    put_all(store, {"alike/\n": b"", "alike/\\n": b""})
    assert shared.run("object", "list", "alike/").stdout.split() == [r"alike/\n", r"alike/\\n"]
