import asyncio
import random
from unittest.mock import Mock

from sheepgroup.daemon import feed
from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Branch, Entry, Record, Start
from sheepgroup.rpc.group_pb2 import STATUS_SHUTDOWN, Event, State
from simulators.group.disk import Directory


def test_an_epoch_is_translated_once_for_all_subscribers(monkeypatch):
    translate = Mock(wraps=feed.epoch_message)
    monkeypatch.setattr(feed, "epoch_message", translate)
    log = EpochLog(Directory.blank(random.Random(0)).file, "log")
    news = feed.Feed(log)

    async def watch():
        terms = []

        async def write(batch):
            terms.extend(event.epoch.term for event in batch.events if event.HasField("epoch"))

        with news.subscribe(0, notes=False) as subscriber:
            await subscriber.stream(write)
        return terms

    async def publish():
        for term in (1, 2):
            record = Record(term, term, b"", (Branch(1, "c"),), 1, (), 0, Start.NONE, "", (), 3)
            log.commit(log.store(LogWrite(term, [Entry.of(record)], term, 0)))
            news.publish_epoch(term)
        news.publish_state(Event(state=State(status=STATUS_SHUTDOWN)))

    async def main():
        return await asyncio.gather(*(watch() for _ in range(50)), publish())

    assert asyncio.run(main())[:-1] == [[1, 2]] * 50
    assert translate.call_count == 2
