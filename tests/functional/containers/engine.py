"""Reads the files in deploy/, and runs what they say in namespaces, since the tests have no container engine.

The root is read-only and holds this machine's programs in place of the image's. It has no /etc/passwd.
"""

import json
import os
import re
import shlex
import shutil
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import yaml

from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import families

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
PROGRAMS = ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix, sys.prefix, ROOT)


def instructions(name):
    """The arguments of each such instruction in the Containerfile's last stage."""
    stage = (DEPLOY / "Containerfile").read_text().rpartition("\nFROM ")[2]
    return re.findall(rf"^{name} (.*)", stage, re.MULTILINE)


def kubernetes_objects():
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}


def make_volume(folder, mode, group):
    if not folder.exists():
        folder.mkdir(parents=True)
        os.chown(folder, 0, group)
        folder.chmod(mode)
    return folder


@dataclass
class Spec:
    name: str
    dns_name: str
    args: list[str]
    env: dict[str, str]
    user: str
    group: int
    """A supplementary one."""
    volumes: dict[str, Path]
    read_only_volumes: list[str]
    ready_command: list[str]


def compose_specs(folder):
    """A new named volume is a copy of the image's folder."""
    (made,) = (shlex.split(line) for line in instructions("RUN"))
    modes = dict.fromkeys(made[4:], int(made[3], 8))
    for name, service in yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].items():
        assert service["read_only"] and "depends_on" not in service
        named = (each.split(":") for each in service["volumes"])
        volumes = {path: make_volume(folder / volume, modes[path], 0) for volume, path in named}
        volumes |= {path: make_volume(folder / f"{name}-tmp", 0o1777, 0) for path in service["tmpfs"]}
        kind, *check = service["healthcheck"]["test"]
        assert kind == "CMD"
        (user,) = instructions("USER")
        yield Spec(name, name, service["command"], service["environment"], user, 0, volumes, [], check)


def pod_specs(folder, key_file):
    objects = kubernetes_objects()
    title, stateful_set = objects["StatefulSet"]["metadata"]["name"], objects["StatefulSet"]["spec"]
    pod = stateful_set["template"]["spec"]
    (container,), security = pod["containers"], pod["securityContext"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    group, mounts = security["fsGroup"], container["volumeMounts"]
    for number in range(stateful_set["replicas"]):
        name, env = f"{title}-{number}", {}
        fields = {"metadata.name": name, "metadata.namespace": "farm"}
        for each in container["env"]:
            source = each.get("valueFrom")
            env[each["name"]] = (
                fields[source["fieldRef"]["fieldPath"]] if source else _expand(each["value"], env)
            )
        volumes = {m["mountPath"]: make_volume(folder / name / m["name"], 0o2770, group) for m in mounts}
        for each in (each for each in pod["volumes"] if "secret" in each):
            key = shutil.copy(key_file, folder / name / each["name"])
            os.chown(key, 0, group)
            os.chmod(key, each["secret"].get("defaultMode", 0o644) | 0o440)
        yield Spec(
            name,
            f"{name}.{stateful_set['serviceName']}.farm.svc",
            [_expand(each, env) for each in container["args"]],
            env,
            f"{security['runAsUser']}:{security['runAsGroup']}",
            group,
            volumes,
            [each["mountPath"] for each in mounts if each.get("readOnly")],
            container["readinessProbe"]["exec"]["command"],
        )


def _expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)


class Container:
    def __init__(self, cluster, spec, host, hosts_file):
        self.cluster, self.spec, self.host, self.hosts_file = cluster, spec, host, hosts_file
        self.root = make_volume(cluster.folder / f"{spec.name}-root", 0o755, 0)
        self.log_file = cluster[host.number].log_file  # The fixture shows it, and looks in it for tracebacks.

    def start(self):
        root, spec = self.root, self.spec
        shared = {str(path): path for path in PROGRAMS if os.path.exists(path)}
        steps = ["umask 022", f"hostname {spec.name}", f"mount -t tmpfs -o mode=755 root {root}"]
        # The volumes come first, since the programs may be below one of them, in /tmp.
        for path, source in (spec.volumes | shared).items():
            access = "ro" if path in shared or path in spec.read_only_volumes else "rw"
            steps += [f"mkdir -p {root}{path}", f"mount --bind -o {access} {source} {root}{path}"]
        steps += [
            f"mkdir -p {root}/proc {root}/dev {root}/etc",
            f"mount -t proc proc {root}/proc",
            f"echo 'hosts: files' > {root}/etc/nsswitch.conf",
        ]
        files = {"/etc/hosts": self.hosts_file} | {device: device for device in ("/dev/null", "/dev/urandom")}
        for path, source in files.items():
            steps += [f"touch {root}{path}", f"mount --bind {source} {root}{path}"]
        steps += [f"mount -o remount,ro {root}", 'exec "$@"']
        (entrypoint,) = map(json.loads, instructions("ENTRYPOINT"))
        namespaces = [*self.host.prefix, "unshare", "--mount", "--uts", "--pid", "--kill-child"]
        with self.log_file.open("a") as log:
            program = [*namespaces, "sh", "-ec", "\n".join(steps), "sh", *self._inside()]
            self.process = self.cluster.spawn(
                *entrypoint, *spec.args, program=program, stdout=log, stderr=log
            )

    @property
    def pid(self):
        """Of its process 1."""
        assert self.process.poll() is None, f"{self.spec.name} has ended"
        return wait_until(lambda: families(self.process)[1:])[0]

    def run(self, *command, **options):
        program = ["nsenter", "--target", self.pid, "--net", "--mount", "--uts", "--pid", *self._inside()]
        return self.cluster.run(*command, program=program, **options)

    def is_ready(self):
        return self.run(*self.spec.ready_command, status=None).returncode == 0

    def answers(self, port, path):
        assert self.pid
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.host.address}:{port}{path}", timeout=30):
                return True
        except OSError:
            return False

    def _inside(self):
        env = dict(each.split("=") for each in instructions("ENV")) | self.spec.env
        env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        user = [f"--userspec={self.spec.user}", f"--groups={self.spec.group}"]
        return ["chroot", *user, self.root, "env", "-i", *(f"{name}={text}" for name, text in env.items())]
