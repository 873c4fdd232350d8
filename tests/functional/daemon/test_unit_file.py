"""The systemd unit. Its command runs with its environment, under a folder that stands for the root."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until

pytestmark = pytest.mark.drivers("local")

UNIT = Path("systemd/sheepgroup.service").read_text()
INSTALLED = str(Path(sys.executable).with_name("sheepgroup"))
ENVIRONMENT_OF_0_1_1 = "SHEEPGROUP_DIR=/var/lib/sheepgroup SHEEPGROUP_KEY_FILE=/etc/sheepgroup/cluster.key"


def value(key):
    return " ".join(re.findall(rf"^{key}=(.*)", UNIT, re.MULTILINE))


class Service:
    def __init__(self, cluster):
        self.cluster, self.root = cluster, cluster.folder
        self.state = self.root / "var/lib" / value("StateDirectory")
        self.etc = self.root / "etc/sheepgroup"
        self.state.mkdir(parents=True)
        self.etc.mkdir(parents=True)
        cluster.key_file.copy_into(self.etc, preserve_metadata=True)
        self.configure()

    def configure(self, **paths):
        settings = {"listen": self.cluster[0].address, "driver": self.cluster.spec, **paths}
        lines = [f'{key} = "{setting}"\n' for key, setting in settings.items()]
        (self.etc / "sheepgroup.toml").write_text("no_store = true\n" + "".join(lines))

    def start(self, environment=None, prefix=()):
        line = f"{environment or value('Environment')} {value('ExecStart')}"
        line = re.sub(r"(?<=[= ])/(?=etc|var)", f"{self.root}/", line)
        words = shlex.split(line.replace("/usr/local/bin/sheepgroup", INSTALLED))
        return self.cluster.spawn(*words, program=[*prefix, "env", "-i", f"STATE_DIRECTORY={self.state}"])

    def node_id(self, **options):
        """Runs the node, and asks it with the cluster's key."""
        daemon = self.start(**options)

        def answer():
            assert daemon.poll() is None, daemon.stderr.read()
            with self.cluster.new_client(0) as client:
                return client.info().node.id

        node_id = wait_until(answer)
        daemon.terminate()
        assert daemon.wait(60) == 0
        return node_id

    def failure(self, **options):
        """What it said, and whether systemd would start it again."""
        daemon = self.start(**options)
        said = daemon.communicate(timeout=60)[1]
        assert daemon.returncode > 0
        return said, str(daemon.returncode) not in value("RestartPreventExitStatus").split()


@pytest.fixture
def service(cluster):
    return Service(cluster)


def test_systemd_accepts_the_unit_and_never_gives_it_up(tmp_path):
    needs.program("systemd-analyze", "systemd")
    unit = tmp_path / "sheepgroup.service"
    unit.write_text(UNIT.replace("/usr/local/bin/sheepgroup", INSTALLED))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")
    assert (value("Restart"), value("StartLimitIntervalSec")) == ("on-failure", "0")


def test_the_files_dir_and_key_file_hold(service, cluster):
    (service.etc / "cluster.key").write_text("not this one")
    service.configure(dir=service.root / "srv", key_file=cluster.key_file)
    service.node_id()
    assert (service.root / "srv/identity").exists() and not any(service.state.iterdir())


def test_a_node_set_up_with_the_unit_of_0_1_1_keeps_its_data_and_key(service):
    assert service.node_id(environment=ENVIRONMENT_OF_0_1_1) == service.node_id()


def test_a_dir_that_the_old_unit_overrode_makes_no_new_node(service):
    service.configure(dir=service.root / "srv")
    assert len({service.node_id(environment=ENVIRONMENT_OF_0_1_1) for _ in range(2)}) == 1
    said, retried = service.failure()
    assert f"but {service.state} does" in said and not retried
    assert not (service.root / "srv").exists()


def test_the_start_is_retried_until_the_disk_of_the_files_dir_is_mounted(service):
    needs.namespaces()
    disk, fstab = service.root / "a disk", service.root / "fstab"
    disk.mkdir()
    fstab.write_text(f"# The data\ntmpfs {service.root}/a\\040disk/ tmpfs nofail 0 0\n")
    service.configure(dir=disk / "node")

    def after(step):
        return [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            f'mount --bind {fstab} /etc/fstab; {step}; exec "$@"',
            "sh",
        ]

    said, retried = service.failure(prefix=after("true"))
    assert f"{disk}, which /etc/fstab lists but is not mounted" in said and retried
    service.node_id(prefix=after(f"mount '{disk}'"))
    assert not any(disk.iterdir())
