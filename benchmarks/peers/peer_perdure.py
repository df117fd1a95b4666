"""Perdure: three services in their own processes, on nats-server with an encrypted store, as compose ships it.

With --fsync on it needs nats-server 2.10 or later. `cluster` has three servers on this machine, and three replicas.
"""

import asyncio
import os
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import workloads
from lab import HOST, PORT, version_of
from pydantic import BaseModel

from perdure import Agent, App, Client, Step, workflow
from perdure.testing import ScriptedModel, tool_call

PACKAGE = "perdure"
VARIANTS = ["services", "cluster"]
EMBEDDED = set()
SERVICES = "agent", "workflow", "notifier"

os.environ["PERDURE_NATS_URL"] = f"nats://{HOST}:{PORT}"


class Input(BaseModel):
    value: int | str


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int


class Answer(BaseModel):
    role: str
    text: str
    stop: str
    usage: Usage


script = [tool_call("weather", city="Lisbon"), Answer(**workloads.ANSWER)]
assistant = Agent("assistant", instructions="You know the weather.", model=ScriptedModel(script))


@assistant.tool
async def weather(city: str) -> dict:
    """The weather in a city."""
    return await workloads.tool({"args": {"city": city}})


async def three_times(step: Step, fn, n):
    for _ in range(3):
        n = await step.do("step", fn, n)
    return n


@workflow()
async def steps(step: Step, params: Input) -> int:
    return await three_times(step, workloads.step, params.value)


@workflow()
async def crash(step: Step, params: Input) -> int:
    return await three_times(step, workloads.crash_step, params.value)


@workflow(agent=assistant)
async def prompt(step: Step, params: Input) -> Answer:
    answer = await step.prompt("ask", params.value, output=Answer, timeout="3 days")
    await step.do("save", workloads.save, answer.model_dump())
    return answer


app = App(agents=[assistant], workflows=[steps, crash, prompt])


def start_server(lab):
    server = os.environ.get("PERDURE_NATS_SERVER") or shutil.which("nats-server") or "/usr/sbin/nats-server"
    sync = "sync_interval: always" if lab.fsync else ""
    count = 3 if lab.variant == "cluster" else 1
    routes = ", ".join(f"nats://{HOST}:{PORT + count + number}" for number in range(count))
    for number in range(count):
        name = f"server{number or ''}"
        config = f"server_name: {name}\nlisten: {HOST}:{PORT + number}\n"
        config += f"jetstream {{\nstore_dir: {name}\nkey: benchmark\n{sync}\n}}\n"
        if count > 1:
            config += f"cluster {{\nname: peers\nlisten: {HOST}:{PORT + count + number}\nroutes: [{routes}]\n}}\n"
        (lab.dir / f"{name}.conf").write_text(config)
        lab.spawn(name, [server, "-c", f"{name}.conf"])
        lab.wait_for_port(PORT + number)
    return version_of(server)


@asynccontextmanager
async def worker(lab):
    """The services are children of the worker process, so they are counted as it, and die with it."""
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "PYTHONUNBUFFERED": "1"}
    env["PERDURE_REPLICAS"] = "3" if lab.variant == "cluster" else "1"
    serve = "setpriv", "--pdeathsig", "KILL", Path(sys.executable).with_name("perdure"), "serve"
    for service in SERVICES:
        with (lab.dir / f"{service}.log").open("w") as log:
            await asyncio.create_subprocess_exec(*serve, service, "peer_perdure:app", env=env, stdout=log, stderr=log)
    for service in SERVICES:
        log = lab.dir / f"{service}.log"
        await asyncio.to_thread(lab.wait_for, service, lambda log=log: "ready" in log.read_text())
    yield None


@asynccontextmanager
async def client(lab):
    workflows = {"steps": steps, "crash": crash, "prompt": prompt}
    async with Client(sender="bench") as perdure:

        async def call(workload, workflow_id, arg):
            run = await perdure.start(workflows[workload], Input(value=arg), id=workflow_id)
            result = await run.result()
            return result.model_dump() if isinstance(result, Answer) else result

        yield call
