"""What a node finds on its machine besides the network: a name, a resolver and a service manager."""

import shlex
import socket
from contextlib import suppress

from sheepgroup.testing.cluster import wait_until


def prepare(node, *commands, namespaces=("--mount", "--uts")):
    """Runs shell commands before the node and its commands, in namespaces of their own."""
    script = " && ".join([*commands, 'exec "$@"'])
    node.prefix = [*node.prefix, "unshare", *namespaces, "sh", "-c", script, "sh"]


def give_names(cluster, number, hosts="", *, resolv="", nsswitch="hosts: files\n"):
    """The machine is called mN. Returns its /etc/hosts, which may be written while the node runs."""
    commands = [f"echo m{number} >/proc/sys/kernel/hostname"]
    for name, text in (("hosts", hosts), ("resolv.conf", resolv), ("nsswitch.conf", nsswitch)):
        (file := cluster.folder / f"m{number}.{name}").write_text(text)
        commands.append(f"mount --bind {shlex.quote(str(file))} /etc/{name}")
    prepare(cluster[number], *commands)
    return cluster.folder / f"m{number}.hosts"


def hosts_of(network):
    return "".join(f"{host.address} m{host.number}\n" for host in network.hosts)


def listen_on(node, host, *more):
    node.args = ["--listen", f"{host}:{node.port}", *more]


def stores_and_reads(cluster, writer=0, reader=0):
    """With the command, on the nodes' own machines."""
    cluster.run("object", "put", "key", "-", node=writer, input=f"from {writer}")
    return cluster.run("object", "get", "key", node=reader).stdout == f"from {writer}"


def troubles(cluster, number=0):
    return {trouble.code: trouble.text for trouble in cluster.info(number).reply.health.troubles}


class ServiceManager:
    """Hears what a node tells systemd."""

    def __init__(self, node):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(path := str(node.log_file.with_suffix(".notify")))
        node.env["NOTIFY_SOCKET"] = path
        self.heard = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def wait_for(self, text):
        def found():
            with suppress(BlockingIOError):
                while True:
                    self.heard.append(self._socket.recv(4096).decode())
            return next((message for message in self.heard if text in message), None)

        return wait_until(found, lambda: f"{text!r} among {self.heard[-3:]}")
