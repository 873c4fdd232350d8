import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest

from sheepgroup.errors import InvalidInput
from sheepgroup.store.disk import Disk
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.transfers import Tee, Transfers
from sheepgroup.store_protocol import BLOCK_BYTES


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


@pytest.mark.parametrize("fails", [False, True])
def test_a_replica_that_answers_before_the_upload_ends_leaves_no_task_behind(fails):
    async def stage(parts, context):
        await anext(aiter(parts))
        return await context.abort(grpc.StatusCode.UNAVAILABLE) if fails else b""

    async def upload():
        server, handlers = grpc.aio.server(), {"Stage": grpc.stream_unary_rpc_method_handler(stage)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Peer", handlers)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        async with grpc.aio.insecure_channel(address) as channel:
            peer = SimpleNamespace(store_address=address)
            tee = Tee(SimpleNamespace(stage=channel.stream_unary("/Peer/Stage"), peer=peer))
            await tee.write(b"the last part")
            await asyncio.wait([tee._task])
            await tee.finish()
            await server.stop(None)
            if left := asyncio.all_tasks() - {asyncio.current_task()}:
                _, left = await asyncio.wait(left, timeout=10)
            assert not left

    asyncio.run(upload())
