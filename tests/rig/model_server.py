"""What the local providers share: a small HTTP server that checks each request, and streams a scripted reply."""

import asyncio
import inspect
import json
from dataclasses import dataclass, field


@dataclass
class Reply:
    blocks: list
    stop: str = ""
    input_tokens: int = 10
    output_tokens: int = 5
    midway: object = None  # awaited half way through the last block
    fault: str = ""  # what happens half way through instead: "drop", "end", or an error's type
    container: str = ""


@dataclass
class Error(Exception):
    status: int
    type: str
    message: str = "scripted"
    headers: dict = field(default_factory=dict)
    details: dict = field(default_factory=dict)


def text(words):
    return {"type": "text", "text": words if isinstance(words, str) else json.dumps(words)}


class ModelServer:
    """`refusals` are for requests that break the provider's rules, which no test may send.

    `rejections` are for those that the world has spoilt, as when a link has expired.
    """

    def __init__(self):
        self.requests = []
        self.headers = []
        self.refusals = []
        self.rejections = []
        self.hang_ups = 0
        self.ping_seconds = None
        self.respond = lambda request: "Hello."
        self._handlers = set()

    def script(self, *replies):
        """Each request that is taken gets the next of these."""
        queue = list(replies)
        self.respond = lambda request: queue.pop(0) if queue else Error(400, "invalid_request_error", "script ended")

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle, "127.0.0.1", 0, backlog=2_048)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()

    async def _handle(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        answering = None
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            headers = dict(line.split(": ", 1) for line in head.strip().split("\r\n")[1:])
            request = json.loads(await reader.readexactly(int(headers["content-length"])))
            answering = asyncio.create_task(self._answer(request, headers, writer))
            hung_up = asyncio.create_task(reader.read())
            await asyncio.wait([answering, hung_up], return_when=asyncio.FIRST_COMPLETED)
            hung_up.cancel()
            if answering.done():
                answering.result()
            else:
                self.hang_ups += 1
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            self._handlers.discard(asyncio.current_task())
            if answering is not None:
                answering.cancel()
            writer.close()

    async def _answer(self, request, headers, writer):
        self.requests.append(request)
        self.headers.append(headers)
        try:
            self.check(request, int(headers["content-length"]))
        except (AssertionError, KeyError, TypeError) as problem:
            self.refusals.append(repr(problem))
            reply = Error(400, "invalid_request_error", str(problem))
        except Error as rejection:
            self.rejections.append(reply := rejection)
        else:
            reply = self.respond(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Error):
            body = json.dumps(self.error_body(reply)).encode()
            headers = reply.headers | {"content-type": "application/json", "content-length": len(body)}
            writer.write(_head(reply.status, headers) + body)
            return
        if not isinstance(reply, Reply):
            is_block = isinstance(reply, dict) and "type" in reply
            reply = Reply(reply if isinstance(reply, list) else [reply if is_block else text(reply)])
        writer.write(_head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"}))

        def send(lines):
            data = f"{lines}\n\n".encode()
            writer.write(b"%x\r\n%b\r\n" % (len(data), data))

        await self.stream(request, reply, send)
        if reply.fault != "drop":
            writer.write(b"0\r\n\r\n")

    async def pause(self, reply, ping):
        """Half way through a reply."""
        if not reply.midway:
            return
        waiting = asyncio.ensure_future(reply.midway())
        try:
            while not (await asyncio.wait([waiting], timeout=self.ping_seconds))[0]:
                ping()
            waiting.result()
        finally:
            waiting.cancel()


def _head(status, headers):
    lines = [f"HTTP/1.1 {status} X", "connection: close", *(f"{key}: {value}" for key, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()
