"""A small bank that pays whatever it is asked, as often as it is asked. Run it with `python bank.py [PORT [HOST]]`."""

import asyncio
import itertools
import json
import os
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, ClassVar

from pydantic import BaseModel


class Receipt(BaseModel):
    payment: int
    order_id: str
    amount: Decimal
    reference: str
    at: datetime


async def refund(order_id: str, amount: Decimal, reference: str) -> Receipt:
    return Receipt(**await _call("POST", {"order_id": order_id, "amount": str(amount), "reference": reference}))


async def find(reference: str) -> Receipt | None:
    return next((payment for payment in await payments() if payment.reference == reference), None)


async def payments() -> list[Receipt]:
    return [Receipt(**payment) for payment in await _call("GET")]


async def _call(method: str, body: dict[str, str] | None = None) -> Any:
    def call() -> Any:
        connection = HTTPConnection(os.environ.get("BANK_ADDRESS", "127.0.0.1:8099"), timeout=20)
        try:
            connection.request(method, "/payments", json.dumps(body) if body else None)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    return await asyncio.to_thread(call)


class Counter(BaseHTTPRequestHandler):
    payments: ClassVar[list[object]] = []
    numbers = itertools.count(1)

    def do_GET(self) -> None:
        self.answer(self.payments)

    def do_POST(self) -> None:
        payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        payment |= {"payment": next(self.numbers), "at": datetime.now(UTC).isoformat()}
        self.payments.append(payment)
        print(f"paid {payment['amount']} for order {payment['order_id']}", flush=True)
        time.sleep(float(os.environ.get("BANK_DELAY", 0)))  # the money has gone, and the caller does not know yet
        self.answer(payment)

    def answer(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8099
    host = sys.argv[2] if sys.argv[2:] else "127.0.0.1"
    with ThreadingHTTPServer((host, port), Counter) as server:
        print(f"bank ready on {host}:{server.server_port}", flush=True)
        server.serve_forever()
