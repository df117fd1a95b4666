"""Takes the bank's dispute webhook, on loopback. Run it with `python disputes.py [PORT]`."""

import asyncio
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic import BaseModel

from perdure import Client, PerdureError


class Dispute(BaseModel):
    id: str
    order_id: str
    conversation: str
    reason: str


async def pass_on(dispute: Dispute) -> None:
    """One durable call tells the model and the operators. The key makes the bank's retries harmless."""
    async with Client(sender="disputes") as client:
        await client.conversation("support", dispute.conversation).notice(
            f"Order {dispute.order_id} is disputed: {dispute.reason}",
            source="bank",
            channel="ops",
            inform_model=True,
            idempotency_key=dispute.id,
        )


class Hook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), 65_536))
            asyncio.run(pass_on(Dispute.model_validate_json(body)))
        except (ValueError, PerdureError) as error:
            self.send_error(503 if getattr(error, "code", "") == "unavailable" else 400, explain=str(error))
        else:
            self.send_response(204)
            self.end_headers()


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8098), Hook) as server:
        print(f"disputes ready on 127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
