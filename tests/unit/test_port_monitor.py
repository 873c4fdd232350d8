import asyncio
import time

from sheepgroup_drivers.port_monitor import FIRST_PAUSE_S, PortMonitor


async def listen():
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda _, writer: accepted.put_nowait(writer), "127.0.0.1", 0)
    return server, server.sockets[0].getsockname()[1], accepted


def test_it_returns_when_the_other_end_hangs_up_and_then_finds_the_port_closed():
    async def story():
        server, port, accepted = await listen()
        monitor = PortMonitor("localhost", port, timeout_s=60)
        closed = asyncio.create_task(monitor.wait())
        connection = await accepted.get()
        connection.write(b"whatever a server may say")
        await connection.drain()
        assert not closed.done()
        server.close()
        connection.close()
        return await closed, await monitor.wait()

    assert asyncio.run(story()) == (True, False)


def test_a_port_that_keeps_refusing_is_probed_ever_more_rarely():
    async def story():
        server, port, _ = await listen()
        server.close()
        monitor, began = PortMonitor("127.0.0.1", port, timeout_s=60), time.monotonic()
        for _ in range(8):
            await monitor.wait()
        return time.monotonic() - began

    assert asyncio.run(story()) >= 100 * FIRST_PAUSE_S
