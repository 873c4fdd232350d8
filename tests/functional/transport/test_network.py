"""Tests that break the network prove nothing unless it really breaks."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.network import Network

ECHO = """
import socket, sys
with socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET, socket.SOCK_DGRAM) as s:
    s.bind((sys.argv[1], 7))
    print(flush=True)
    while True:
        s.sendto(*s.recvfrom(65536))
"""
ASK = """
import json, socket, sys, time
host, size, count, patience_s = sys.argv[1], *map(int, sys.argv[2:4]), float(sys.argv[4])
answers = []
with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as s:
    s.connect((host, 7))
    s.settimeout(patience_s)
    began = time.monotonic()
    try:
        for _ in range(count):
            s.send(bytes(size))
        while len(answers) < count:
            s.recv(65536)
            answers.append(time.monotonic() - began)
    except TimeoutError:
        pass
    except OSError as error:
        answers = type(error).__name__
print(json.dumps(answers))
"""


@pytest.mark.parametrize("ipv6", [False, True])
def test_each_fault_strikes_between_the_hosts_and_spares_the_test_process(ipv6):
    needs.namespaces()
    with Network(2, ipv6=ipv6) as network, ExitStack() as resources:
        server = network[1]
        echo = subprocess.Popen([*server.prefix, sys.executable, "-c", ECHO, server.address], stdout=-1)
        resources.enter_context(echo)
        resources.callback(echo.kill)
        echo.stdout.readline()

        def ask(size=100, count=1, pto_s=20, prefix=network[0].prefix):
            command = [*prefix, sys.executable, "-Sc", ASK, server.address, size, count, pto_s]
            return json.loads(subprocess.check_output(list(map(str, command))))

        assert len(ask()) == 1
        network.partition([0], [1])
        assert ask(pto_s=0.1) == []
        assert len(ask(prefix=())) == 1
        network.heal()

        network.block([0], [1], reject=True)
        assert ask() == "ConnectionRefusedError"
        network.heal()

        server.drop_above(1300)
        largest = 1300 - (48 if ipv6 else 28)
        assert len(ask(largest)) == 1
        assert ask(largest + 1, pto_s=0.1) == []
        network[0].drop_above(1300, hook="output")
        assert ask(largest + 1) == "PermissionError"
        network.heal()

        server.delay(0.2)
        assert ask()[0] >= 0.2
        network.heal()

        server.lose(0.3)
        assert 20 < len(ask(count=100, pto_s=1)) < 80
