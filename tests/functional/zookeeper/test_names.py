from sheepgroup.testing import needs


def give_own_hosts_file(node, folder):
    """The node resolves names from the returned file alone, and asks no name server."""
    needs.namespaces()
    hosts, nsswitch = folder / "hosts", folder / "nsswitch.conf"
    hosts.write_text("127.0.0.1 localhost\n")
    nsswitch.write_text("hosts: files\n")
    script = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'
    node.prefix = ["unshare", "--mount", "sh", "-c", script, "sh", hosts, nsswitch]
    return hosts


def test_a_node_waits_until_a_name_resolves_and_says_so(make_cluster, zookeeper_server, tmp_path):
    cluster, port = make_cluster("zookeeper", store=False), zookeeper_server.port
    cluster[0].spec = cluster.spec.replace(zookeeper_server.address, f"zk1.test:{port},zk2.test:{port}")
    hosts = give_own_hosts_file(cluster[0], tmp_path)
    cluster.launch(0).wait_log(0, "the name zk2.test does not resolve")
    cluster.wait_info(0, lambda info: "does not resolve" in info.reason)
    waits = [line for line in cluster[0].log().splitlines() if line.endswith("Waiting for it.")]
    for name in ("zk1.test", "zk2.test"):
        assert sum(f"name {name} does not resolve" in line for line in waits) == 1
    hosts.write_text("127.0.0.1 localhost zk2.test\n")
    cluster.settle().format()
