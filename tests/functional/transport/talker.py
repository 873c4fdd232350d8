"""A process with one transport on real sockets, which streams numbered messages to its peer.

Each line of input is a command in JSON, and is answered by a line of JSON with its state.
"""

import asyncio
import dataclasses
import json
import logging
import sys
import time

import msgspec

from sheepgroup.driver import DriverSettings
from sheepgroup.errors import SheepgroupError
from sheepgroup_drivers.knet.transport.events import Datagram, PeerUp, Received
from sheepgroup_drivers.knet.transport.options import KnetOptions
from sheepgroup_drivers.knet.transport.udp import UdpTransport
from tests.simulation.transport_rig import message

SIZES = (8 << 10, 128 << 10)
BEAT_S = 0.04


class Talker:
    def __init__(self, name, host, options):
        options = msgspec.convert(json.loads(options), KnetOptions)
        self.transport = UdpTransport(
            DriverSettings("", name, host, 7000, (b"key",), 3, options=options), self.check
        )
        self.peer = None
        self.talking = False
        self.sent = self.heard = 0
        self.events, self.faults = [], []
        self.beat_at = None
        self.longest_silence_s = 0.0

    def check(self, events):
        for event in events:
            if isinstance(event, Received):
                if event.payload != message(self.heard, SIZES[self.heard % 2]):
                    self.faults.append(f"message {self.heard} is not what was sent")
                self.heard += 1
            elif isinstance(event, Datagram):
                self.longest_silence_s = max(self.longest_silence_s, self.silence_s())
                self.beat_at = time.monotonic()
            else:
                self.events.append(type(event).__name__)
                if isinstance(event, PeerUp):
                    self.peer = event.peer

    def silence_s(self):
        return time.monotonic() - self.beat_at if self.beat_at else 0.0

    async def talk(self):
        while True:
            if self.peer:
                self.transport.send_datagram(self.peer, b"beat")
                if self.talking and self.transport.backlog(self.peer) < 1 << 20:
                    self.transport.send(self.peer, message(self.sent, SIZES[self.sent % 2]))
                    self.sent += 1
            await asyncio.sleep(BEAT_S)

    def obey(self, contact=None, talking=None, options=None):
        refusal = ""
        if contact:
            self.transport.contact(contact)
        if talking is not None:
            self.talking = talking
        if options is not None:
            try:
                self.transport.reconfigure(msgspec.convert(options, KnetOptions))
            except SheepgroupError as error:
                refusal = str(error)
        return {
            "links": [dataclasses.asdict(link) for link in self.transport.links()],
            "refusal": refusal,
            "cpu_s": time.process_time(),
            "clock_s": time.monotonic(),
            "longest_silence_s": max(self.longest_silence_s, self.silence_s()),
            **{name: getattr(self, name) for name in ("sent", "heard", "events", "faults")},
        }


async def main():
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {sys.argv[1]}: %(message)s")
    talker = Talker(*sys.argv[1:])
    await talker.transport.open()
    talking = asyncio.create_task(talker.talk())
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(talker.obey(**json.loads(line))), flush=True)
    talking.cancel()
    talker.transport.close()


if __name__ == "__main__":
    asyncio.run(main())
