import asyncio
import time

from sheepgroup_drivers.tripwire import FIRST_PAUSE_S, Tripwire


async def listen():
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda _, writer: accepted.put_nowait(writer), "127.0.0.1", 0)
    return server, server.sockets[0].getsockname()[1], accepted


def test_it_trips_when_the_other_end_hangs_up_and_then_finds_the_port_closed():
    async def story():
        server, port, accepted = await listen()
        tripwire = Tripwire("localhost", port, timeout_s=60)
        tripped = asyncio.create_task(tripwire.wait())
        connection = await accepted.get()
        connection.write(b"whatever a server may say")
        await connection.drain()
        assert not tripped.done()
        server.close()
        connection.close()
        return await tripped, await tripwire.wait()

    assert asyncio.run(story()) == (True, False)


def test_a_port_that_keeps_refusing_is_dialled_ever_more_rarely():
    async def story():
        server, port, _ = await listen()
        server.close()
        tripwire, began = Tripwire("127.0.0.1", port, timeout_s=60), time.monotonic()
        for _ in range(8):
            await tripwire.wait()
        return time.monotonic() - began

    assert asyncio.run(story()) >= 100 * FIRST_PAUSE_S
