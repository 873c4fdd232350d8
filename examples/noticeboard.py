"""A replicated noticeboard: a whole storage node, for `sheepgroup serve --attach`.

    python noticeboard.py serve             keeps a replica in ./board.json
    python noticeboard.py post TOPIC TEXT   on any node

A notice's version is the token of the lock under which it was posted, and the highest version wins. So
replicas may hear a notice late, twice or from an old disk, and still end up equal.
"""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

from sheepgroup.client import AsyncClient
from sheepgroup.errors import SheepgroupError, Unavailable
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING, StorageReport

FILE = Path("board.json")


async def post(client: AsyncClient, topic: str, text: str) -> None:
    async with client.lock(f"noticeboard/{topic}", wait=30) as lock:
        await client.notify(json.dumps([topic, lock.token, text]).encode())


async def serve(client: AsyncClient) -> None:
    board = json.loads(FILE.read_text()) if FILE.exists() else {}
    await wait_for_daemon(client)
    events = client.watch(notes=True)
    await anext(events)  # Subscribed before joining, so that nothing sent to a newcomer is missed.
    async with client.attach(report=check_disk):
        async for event in events:
            if event.HasField("epoch"):
                print(f"epoch {event.epoch.epoch}: {event.epoch.cause}", flush=True)
            elif event.state.status == STATUS_RUNNING:
                await share(client, board)
            elif merge(board, event.notes.payloads):
                await asyncio.to_thread(save, board)


async def wait_for_daemon(client: AsyncClient) -> None:
    for _ in range(600):
        try:
            await client.info()
            return
        except Unavailable:
            await asyncio.sleep(0.1)


def check_disk() -> StorageReport:
    """If this raises or hangs, the node leaves the cluster."""
    return StorageReport(free_bytes=shutil.disk_usage(".").free)


async def share(client: AsyncClient, board: dict) -> None:
    """Brings those who were away up to date."""
    try:
        async with client.sender() as sender:
            for topic, (version, text) in board.items():
                await sender.send(json.dumps([topic, version, text]).encode())
    except Unavailable as error:
        print(f"will share again when the cluster runs: {error}", flush=True)


def merge(board: dict, payloads: list[bytes]) -> bool:
    changed = False
    for topic, version, text in map(json.loads, payloads):
        if topic not in board or version > board[topic][0]:
            board[topic], changed = [version, text], True
    return changed


def save(board: dict) -> None:
    with open("board.draft", "w") as draft:
        json.dump(board, draft)
        draft.flush()
        os.fsync(draft.fileno())
    os.replace("board.draft", FILE)
    folder = os.open(".", os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


async def main(args: list[str]) -> None:
    if args != ["serve"] and (args[:1] != ["post"] or len(args) != 3):
        sys.exit(__doc__)
    async with AsyncClient(keepalive=False) as client:
        await (serve(client) if args == ["serve"] else post(client, *args[1:]))


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1:]))
    except SheepgroupError as error:
        sys.exit(str(error))
