import json
import re
import shutil
import signal
import subprocess

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until


def export(cluster, folder, *args):
    """The environment of a client that has this certificate, and no key."""
    cluster.run("key", "export", folder, *args)
    return {"SHEEPGROUP_CERT_DIR": str(folder), "SHEEPGROUP_KEY_FILE": str(folder / "no-key")}


def test_a_new_key_is_private_and_never_replaces_one(idle, tmp_path):
    path = tmp_path / "folder" / "key"
    env = {"SHEEPGROUP_KEY_FILE": str(path)}
    told = idle.run("key", "new", env=env).stdout
    secret = path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600 and secret[:8] not in told
    assert "exists" in idle.run("key", "new", env=env, status=1).stderr
    assert path.read_text() == secret


@pytest.mark.parametrize("mode", [0o644, 0o602], ids=oct)
def test_a_key_that_is_open_to_others_is_refused_with_a_remedy_that_works(idle, tmp_path, mode):
    certificate = export(idle, tmp_path / "a folder")
    for path, env in ((tmp_path / "a folder" / "key.pem", certificate), (idle.key_file, {})):
        path.chmod(mode)
        refusal = idle.run("cluster", "info", env=env, status=1).stderr
        assert "Other users can" in refusal
        if not env:
            assert idle.launch(0).wait_exit(0) == 1 and "Other users can" in idle[0].log()
        subprocess.run(re.search(r"`(chmod .*?)`", refusal)[1], shell=True, check=True)
        assert "No node listens" in idle.run("cluster", "info", env=env, status=1).stderr


def test_a_group_may_read_the_key_as_with_a_credential_from_systemd(idle):
    idle.key_file.chmod(0o440)
    idle.start(0).run("cluster", "format")


def test_rotation_steps_out_of_order_lose_no_key(idle):
    idle.key_file.chmod(0o640)
    idle.run("key", "add")
    both, (old, new) = idle.key_file.read_text(), [key["key"] for key in idle.json("key", "list")]
    assert "under way" in idle.run("key", "add", status=1).stderr
    assert "in use" in idle.run("key", "drop", old, status=1).stderr
    assert new in idle.run("key", "use", "cafe", status=2).stderr
    assert idle.key_file.read_text() == both and idle.key_file.stat().st_mode & 0o777 == 0o640


def test_each_role_may_do_its_own_work_and_no_more(running, tmp_path):
    commands = {"reader": "epoch list", "writer": "lock run a -- true", "admin": "node set n0 --weight 0"}
    roles = list(commands)
    for rank, role in enumerate(roles):
        env = export(running, tmp_path / role, "--role", role)
        running.run(*commands[role].split(), env=env)
        for higher in roles[rank + 1 :]:
            assert (
                f"needs the role {higher}" in running.run(*commands[higher].split(), env=env, status=1).stderr
            )
    assert (tmp_path / "admin" / "key.pem").stat().st_mode & 0o777 == 0o600
    assert "--replace" in running.run("key", "export", tmp_path / "admin", status=1).stderr


def test_a_certificate_that_is_expired_foreign_or_garbled_is_refused_with_the_reason(running, idle, tmp_path):
    brief = export(running, tmp_path / "brief", "--valid-for", "1s")
    wait_until(lambda: "expired" in running.run("cluster", "info", env=brief, status=None).stderr)
    export(running, tmp_path / "brief", "--replace")
    running.run("cluster", "info", env=brief)
    assert (
        "another key" in running.run("cluster", "info", env=export(idle, tmp_path / "other"), status=1).stderr
    )
    for name in ("key.pem", "ca.pem", "cert.pem"):
        garbled = export(running, tmp_path / name)
        (tmp_path / name / name).write_text("not a certificate")
        [line] = running.run("cluster", "info", env=garbled, status=1).stderr.splitlines()
        assert "key export" in line


@pytest.mark.cluster(store=False)
def test_the_key_is_rotated_while_the_cluster_runs(cluster, tmp_path):
    def restart_one_at_a_time():
        for number in (0, 1):
            cluster.stop(number).wait_running().start(number).wait_running()

    cluster.start(0, 1).format()
    stale = export(cluster, tmp_path / "stale")
    old_file = tmp_path / "old.key"
    shutil.copy(cluster.key_file, old_file)

    cluster.run("key", "add")
    old, new = [key["key"] for key in cluster.json("key", "list")]
    restart_one_at_a_time()
    fresh = export(cluster, tmp_path / "fresh", "--key", new)
    cluster.run("cluster", "info", env=fresh)
    cluster.run("key", "use", new)
    restart_one_at_a_time()
    cluster.run("key", "drop", old)
    restart_one_at_a_time()

    epochs = cluster.json("epoch", "list", env=fresh)
    assert [epoch["start"] for epoch in epochs] == ["format"] + ["none"] * 12
    assert not any(epoch["restarts"] for epoch in epochs)
    cluster.run("cluster", "info", env=stale, status=1)
    cluster.run("cluster", "info", env={"SHEEPGROUP_KEY_FILE": str(old_file)}, status=1)


def test_grpcurl_reads_the_epochs_with_an_exported_certificate(running, tmp_path):
    needs.require(shutil.which("grpcurl"), "needs grpcurl: micromamba install -c conda-forge grpcurl")
    export(running, tmp_path)
    tls = ["-cacert", "ca.pem", "-cert", "cert.pem", "-key", "key.pem", "-authority", "sheepgroup"]

    def call(method):
        command = ["grpcurl", *tls, running[0].address, f"sheepgroup.v1.{method}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    first = json.loads(call("Group/ReadEpochs").stdout)["epochs"][0]
    assert (first["epoch"], sorted(member["name"] for member in first["members"])) == ("1", ["n0", "n1"])
    assert "PermissionDenied" in call("Admin/Shutdown").stderr


def test_an_empty_certificate_folder_name_does_not_fall_back_to_the_key(running):
    assert "is empty" in running.run("cluster", "info", env={"SHEEPGROUP_CERT_DIR": ""}, status=1).stderr


def test_a_reload_says_that_a_changed_key_file_needs_a_restart(idle):
    idle.start(0).run("key", "add")
    idle[0].process.send_signal(signal.SIGHUP)
    idle.wait_log(0, "was reloaded")
    assert "accepts the keys that it started with" in idle[0].log()
