import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sheepgroup.client.store_rules import BLOCK_BYTES
from sheepgroup.errors import InvalidInput
from sheepgroup.store.disk import Disk
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.transfers import Transfers


@pytest.mark.parametrize("count", [0, 4])
def test_an_upload_that_is_cancelled_while_it_cleans_up_leaves_no_file(tmp_path, count):
    """gRPC reports a caller that has gone twice: as the end of its stream, and by cancelling the handler."""
    free, ended = threading.Event(), asyncio.Event()

    async def blocks():
        for _ in range(count):
            yield bytes(BLOCK_BYTES), 0
        ended.set()
        raise InvalidInput("The upload ended before its last part.")

    async def upload(disk):
        pool = ThreadPoolExecutor(1)
        asyncio.get_running_loop().set_default_executor(pool)
        pool.submit(free.wait)
        transfers = Transfers(disk, StoreOptions(), lambda _: None, lambda: None)
        receiving = asyncio.create_task(transfers.receive(bytes(16), blocks(), 0))
        await ended.wait()
        for _ in range(6):
            receiving.cancel()
            await asyncio.sleep(0)
        free.set()
        await asyncio.wait([receiving])
        assert receiving.cancelled()

    with closing(Disk(tmp_path / "store", StoreOptions())) as disk:
        asyncio.run(upload(disk))
    assert list((tmp_path / "store" / "incoming").iterdir()) == []
