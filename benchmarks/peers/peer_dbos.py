"""DBOS on PostgreSQL, with async workflows and steps.

embedded  the caller runs the workflow in its own process, with no queue and no polling
queue     a separate DBOSClient enqueues it; queue and result are polled every 10 ms (default: 1 s)
"""

from contextlib import asynccontextmanager

import workloads
from dbos import DBOS, DBOSClient, SetWorkflowID
from lab import POSTGRES_URL

PACKAGE = "dbos"
VARIANTS = ["embedded", "queue"]
EMBEDDED = {"embedded"}
POLL_S = 0.01

step = DBOS.step()(workloads.step)
crash_step = DBOS.step()(workloads.crash_step)
model = DBOS.step()(workloads.model)
tool = DBOS.step()(workloads.tool)
save = DBOS.step()(workloads.save)


@DBOS.workflow(name="steps")
async def steps(n):
    for _ in range(3):
        n = await step(n)
    return n


@DBOS.workflow(name="crash")
async def crash(n):
    for _ in range(3):
        n = await crash_step(n)
    return n


@DBOS.workflow()
async def conversation(text):
    call = await model({"role": "user", "text": text})
    return await model(await tool(call))


@DBOS.workflow(name="prompt")
async def prompt(text):
    with SetWorkflowID(f"conversation-{DBOS.workflow_id}"):
        answer = await conversation(text)
    await save(answer)
    return answer


WORKFLOWS = {"steps": steps, "crash": crash, "prompt": prompt}


def start_server(lab):
    return lab.start_postgres()


@asynccontextmanager
async def worker(lab):
    async def call(workload, workflow_id, arg):
        with SetWorkflowID(workflow_id):
            return await WORKFLOWS[workload](arg)

    DBOS(config={"name": "bench", "system_database_url": POSTGRES_URL, "enable_otlp": False, "log_level": "WARNING"})
    DBOS.launch()
    try:
        if lab.variant == "queue":
            await DBOS.register_queue_async("bench", polling_interval_sec=POLL_S)
        yield call
    finally:
        DBOS.destroy()


@asynccontextmanager
async def client(lab):
    async def call(workload, workflow_id, arg):
        options = {"queue_name": "bench", "workflow_name": workload, "workflow_id": workflow_id}
        handle = await dbos.enqueue_async(options, arg)
        return await handle.get_result(polling_interval_sec=POLL_S)

    dbos = DBOSClient(system_database_url=POSTGRES_URL, application_name="bench")
    try:
        yield call
    finally:
        dbos.destroy()


async def resume(workload, workflow_id, arg):
    """DBOS.launch() recovers the workflow by itself: this only watches."""
    handle = await DBOS.retrieve_workflow_async(workflow_id)
    return await handle.get_result(polling_interval_sec=POLL_S)
