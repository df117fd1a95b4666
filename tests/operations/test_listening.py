import asyncio

from starlette.responses import PlainTextResponse

from perdure.hosting.probes import listening


async def test_an_idle_connection_outlasts_the_five_seconds_for_which_clients_keep_one():
    async with listening(PlainTextResponse("hello"), "127.0.0.1", 0) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port.number)
        for pause in (0, 5.2):
            await asyncio.sleep(pause)
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert (await reader.readuntil(b"hello")).startswith(b"HTTP/1.1 200")
        writer.close()
