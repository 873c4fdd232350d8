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
from contextlib import suppress
from pathlib import Path

from sheepgroup.client import AsyncClient
from sheepgroup.errors import SheepgroupError, Unavailable
from sheepgroup.rpc import group_pb2 as pb

FILE = Path("board.json")


async def post(client: AsyncClient, topic: str, text: str) -> None:
    async with client.lock(f"noticeboard/{topic}", wait=30) as lock:
        await client.notify(json.dumps([topic, lock.token, text]).encode())


async def serve(client: AsyncClient) -> None:
    board = json.loads(FILE.read_text()) if FILE.exists() else {}
    while True:  # Subscribes before joining, so that nothing sent to a newcomer is missed.
        with suppress(Unavailable):
            epoch = (await anext(events := client.watch(notes=True))).epoch
            break
        await asyncio.sleep(0.1)
    async with client.attach(report=check_disk, reports_data=True) as node:
        heard, owing = set(), {node.node_id}  # Who has shared its board in this term, and who has yet to.
        async for event in events:
            if event.HasField("epoch"):
                epoch, heard = event.epoch, set()
                owing = owing - {c.id for c in epoch.changes if c.kind == "removed"} | {node.node_id}
                print(f"epoch {epoch.epoch}: {epoch.cause}", flush=True)
            elif event.state.status == pb.STATUS_RUNNING:
                owing |= {member.id for member in epoch.members if member.storage}
                await share(client, board, epoch.term)
            elif merge(board, event.notes.payloads):
                await asyncio.to_thread(save, board)
            if b"%d" % epoch.term in event.notes.payloads:
                heard.add(event.notes.sender_id)
            owing -= heard
            state = pb.DATA_STATE_RECOVERING if owing else pb.DATA_STATE_RECOVERED
            when = {"forced_starts": epoch.forced_starts, "term": epoch.term}
            node.report_data(pb.DataReport(**when, state=state, redundant=True))


def check_disk() -> pb.StorageReport:  # If this raises or hangs, the node leaves the cluster.
    return pb.StorageReport(free_bytes=shutil.disk_usage(".").free)


async def share(client: AsyncClient, board: dict, term: int) -> None:
    with suppress(Unavailable):  # It is shared again when the cluster runs.
        async with client.sender() as sender:
            for topic, (version, text) in board.items():
                await sender.send(json.dumps([topic, version, text]).encode())
            await sender.send(b"%d" % term)  # Marks the end.


def merge(board: dict, payloads: list[bytes]) -> bool:
    changed = False
    for topic, version, text in (json.loads(each) for each in payloads if not each.isdigit()):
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
