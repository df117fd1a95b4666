"""A bare NATS client's view of one namespace."""

import json
import uuid
from contextlib import suppress

import nats
from nats.js.errors import NotFoundError

from perdure_shared.domain.address import escape
from rig.waiting import until


class Bare:
    def __init__(self, connection, namespace):
        self.nats = connection
        self.js = connection.jetstream()
        self.namespace = namespace

    @classmethod
    async def connect(cls, url, namespace):
        async def quiet(error):
            pass

        connection = await nats.connect(url, max_reconnect_attempts=-1, reconnect_time_wait=0.1, error_cb=quiet)
        return cls(connection, namespace)

    def stream(self, name):
        return f"{self.namespace.upper()}_{name}"

    async def command(self, target, body, sender="ana", request_id=None):
        """`target` is kind.name.verb. A body of bytes has ID where its request id goes."""
        request_id = request_id or uuid.uuid4().hex
        if isinstance(body, bytes):
            data = body.replace(b"ID", request_id.encode(), 1)
        else:
            data = json.dumps({"request_id": request_id, **body}).encode()
        receipts = await self.nats.subscribe(f"{self.namespace}.reply.{sender}.{escape(request_id)}")
        await self.nats.publish(f"{self.namespace}.cmd.{sender}.{target}", data)
        try:
            return json.loads((await receipts.next_msg(30)).data)
        finally:
            await receipts.unsubscribe()

    async def post(self, target, body, sender="ana"):
        await self.js.publish(f"{self.namespace}.cmd.{sender}.{target}", json.dumps(body).encode())

    async def query(self, target, body, sender="ana"):
        answer = await self.nats.request(f"{self.namespace}.query.{sender}.{target}", json.dumps(body).encode(), 30)
        return json.loads(answer.data)

    async def records(self, key=">", stream="LOG", prefix="log"):
        found, subject = [], f"{self.namespace}.{prefix}.{key}"
        while True:
            request = json.dumps({"seq": found[-1].seq + 1 if found else 1, "next_by_subj": subject}).encode()
            answer = json.loads(
                (await self.nats.request(f"$JS.API.STREAM.MSG.GET.{self.stream(stream)}", request, 10)).data
            )
            if "error" in answer:
                assert answer["error"]["err_code"] == 10037, answer
                return found
            with suppress(NotFoundError):  # it has just left its queue
                found.append(await self.js.get_msg(self.stream(stream), answer["message"]["seq"]))

    async def commits(self, key=">"):
        return [json.loads(record.data) for record in await self.records(key) if record.headers]

    async def events(self, key=">", type=None):
        events = [event for commit in await self.commits(key) for event in commit["events"]]
        return [event for event in events if type in (None, event["type"])]

    async def types(self, key=">"):
        return [event["type"] for event in await self.events(key)]

    async def sees(self, key, type, times=1):
        async def enough():
            return len(events := await self.events(key, type)) >= times and events

        return await until(enough)

    async def depth(self, stream):
        """What is not yet acknowledged."""
        info = await self.js.stream_info(self.stream(stream), subjects_filter=">")
        if stream != "CMD" or info.config.retention == "workqueue":
            return info.state.messages
        consumers = {it.name: it for it in await self.js.consumers_info(self.stream(stream))}
        stored = (info.state.subjects or {}).items()
        unserved = sum(count for subject, count in stored if "_".join(subject.split(".")[3:5]) not in consumers)
        return unserved + sum(it.num_pending + it.num_ack_pending for it in consumers.values())

    async def configure(self, stream, **change):
        """As an operator would."""
        info = await self.nats.request(f"$JS.API.STREAM.INFO.{self.stream(stream)}", b"", 10)
        config = json.dumps(json.loads(info.data)["config"] | change).encode()
        answer = await self.nats.request(f"$JS.API.STREAM.UPDATE.{self.stream(stream)}", config, 10)
        assert "error" not in json.loads(answer.data), answer.data

    async def drained(self):
        """The notifier has read all the log, and every queue is empty."""

        async def empty():
            try:
                notifier = await self.js.consumer_info(self.stream("LOG"), "notifier")
                if notifier.num_pending or notifier.num_ack_pending:
                    return False
            except NotFoundError:
                notifier = None
            if await self.depth("CMD") or await self.depth("WORK"):
                return False
            return notifier is None or notifier.delivered.stream_seq >= await self.last_sequence()

        await until(empty)

    async def last_sequence(self):
        return (await self.js.stream_info(self.stream("LOG"))).state.last_seq

    async def reread_log(self):
        """Makes the notifier relay everything again."""
        await self.js.delete_consumer(self.stream("LOG"), "notifier")

        async def remade():
            return any(it.name == "notifier" for it in await self.js.consumers_info(self.stream("LOG")))

        await until(remade)
        await self.drained()
