"""Restate, one node, with the SDK's own HTTP/2 server as the worker.

http   the client posts to the ingress over kept-alive HTTP/1.1 connections; 2 partitions
stock  the SDK's own client, and the default 24 partitions
"""

import asyncio
import json
import urllib.request
from contextlib import asynccontextmanager

import restate
import workloads
from lab import HOST, PORT, version_of

PACKAGE = "restate-sdk"
VARIANTS = ["http", "stock"]
EMBEDDED = set()
INGRESS, ADMIN, FABRIC, WORKER = range(PORT, PORT + 4)

steps = restate.Workflow("steps")
crash = restate.Workflow("crash")
prompt = restate.Workflow("prompt")
conversation = restate.VirtualObject("conversation")


@steps.main(name="run")
async def run_steps(ctx: restate.WorkflowContext, n: int) -> int:
    for _ in range(3):
        n = await ctx.run_typed("step", workloads.step, n=n)
    return n


@crash.main(name="run")
async def run_crash(ctx: restate.WorkflowContext, n: int) -> int:
    for _ in range(3):
        n = await ctx.run_typed("step", workloads.crash_step, n=n)
    return n


@conversation.handler()
async def turn(ctx: restate.ObjectContext, text: str) -> dict:
    call = await ctx.run_typed("model", workloads.model, message={"role": "user", "text": text})
    result = await ctx.run_typed("tool", workloads.tool, call=call)
    return await ctx.run_typed("model", workloads.model, message=result)


@prompt.main(name="run")
async def run_prompt(ctx: restate.WorkflowContext, text: str) -> dict:
    answer = await ctx.object_call(turn, key=f"conversation-{ctx.key()}", arg=text)
    await ctx.run_typed("save", workloads.save, answer=answer)
    return answer


def start_server(lab):
    (lab.dir / "restate.toml").write_text(f"""
        base-dir = "restate"
        node-name = "bench"
        listen-mode = "tcp"
        bind-ip = "{HOST}"
        bind-address = "{HOST}:{FABRIC}"
        advertised-host = "{HOST}"
        advertised-address = "http://{HOST}:{FABRIC}/"
        disable-telemetry = true
        log-filter = "warn"
        default-num-partitions = {24 if lab.variant == "stock" else 2}
        [ingress]
        bind-address = "{HOST}:{INGRESS}"
        [admin]
        bind-address = "{HOST}:{ADMIN}"
        disable-web-ui = true
        [log-server]
        rocksdb-disable-wal-fsync = {json.dumps(not lab.fsync)}
    """)
    server = lab.home / "restate/restate-server"
    lab.spawn("server", [server, "--no-logo", "--config-file", "restate.toml"])
    lab.wait_for_port(ADMIN)
    lab.wait_for_port(INGRESS)
    return version_of(server)


@asynccontextmanager
async def worker(lab):
    app = restate.app([steps, crash, prompt, conversation])
    serving = asyncio.create_task(restate.serve(app, host=HOST, port=WORKER))
    await asyncio.to_thread(lab.wait_for_port, WORKER)
    yield None
    serving.cancel()


def succeeds(url, body=None):
    data = body and json.dumps(body).encode()
    try:
        urllib.request.urlopen(urllib.request.Request(url, data, {"content-type": "application/json"}), timeout=10)
    except OSError:
        return False
    return True


@asynccontextmanager
async def client(lab):
    deployment = {"uri": f"http://{HOST}:{WORKER}"}
    lab.wait_for("registration", lambda: succeeds(f"http://{HOST}:{ADMIN}/deployments", deployment))
    await asyncio.sleep(1)  # for the ingress to learn of the services
    if lab.variant == "stock":
        handlers = {"steps": run_steps, "crash": run_crash, "prompt": run_prompt}
        async with restate.create_client(f"http://{HOST}:{INGRESS}") as sdk:
            yield lambda workload, workflow_id, arg: sdk.workflow_call(handlers[workload], workflow_id, arg)
        return

    idle = []

    async def call(workload, workflow_id, arg):
        reader, writer = idle.pop() if idle else await asyncio.open_connection(HOST, INGRESS)
        body = json.dumps(arg)
        writer.write(
            f"POST /{workload}/{workflow_id}/run HTTP/1.1\r\nhost: {HOST}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        reply = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if not head.startswith(b"http/1.1 200"):
            raise RuntimeError(head + reply)
        idle.append((reader, writer))
        return json.loads(reply)

    yield call
    for _, writer in idle:
        writer.close()
