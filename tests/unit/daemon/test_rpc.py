import subprocess
from pathlib import Path

import pytest

from sheepgroup.daemon.admin_service import AdminService
from sheepgroup.daemon.diagnostics_service import DiagnosticsService
from sheepgroup.daemon.group_service import GroupService
from sheepgroup.errors import Denied
from sheepgroup.rpc import admin_pb2, diagnostics_pb2, group_pb2, keys
from sheepgroup.rpc.credentials import Role


def test_the_committed_stubs_are_those_of_the_proto_files(tmp_path):
    subprocess.run(["make", "--silent", "stubs", f"STUBS_OUT={tmp_path}"], check=True)
    fresh = {path.name: path.read_text() for path in (tmp_path / "sheepgroup/rpc").iterdir()}
    assert fresh == {path.name: path.read_text() for path in Path("sheepgroup/rpc").glob("*_pb2*")}


@pytest.mark.parametrize(
    ("module", "servicer"),
    [(group_pb2, GroupService), (admin_pb2, AdminService), (diagnostics_pb2, DiagnosticsService)],
)
def test_every_call_checks_a_role(module, servicer):
    (service,) = module.DESCRIPTOR.services_by_name.values()
    unguarded = [
        m.name
        for m in service.methods
        if not isinstance(getattr(getattr(servicer, m.name), "role", None), Role)
    ]
    assert unguarded == []


@pytest.mark.parametrize("saved", ["{}", "{}\r\n", "\n{}\n\n", "\ufeff{} \n"])
def test_a_key_file_with_stray_white_space_holds_the_same_key(tmp_path, saved):
    key = keys.new_key()
    (tmp_path / "key").touch(0o600)
    (tmp_path / "key").write_bytes(saved.format(key.hex()).encode())
    assert keys.read_keys(tmp_path / "key") == (key,)


@pytest.mark.parametrize("content", [b"", b"abcd", b"\xff" * 64])
def test_what_is_not_a_key_is_refused(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(Denied, match="is not a cluster key file"):
        keys.read_keys(tmp_path / "key")


def test_a_new_key_file_is_private_and_made_once(tmp_path):
    path = tmp_path / "folder" / "key"
    assert keys.ensure_keys(path)
    first = keys.read_keys(path)
    assert not keys.ensure_keys(path)
    assert (keys.read_keys(path), path.stat().st_mode & 0o777) == (first, 0o600)
