"""LangGraph, the library, in the caller's process, with durability="sync". A node is a step.

postgres  AsyncPostgresSaver. A saver locks around every query, so 8 savers take turns
sqlite    AsyncSqliteSaver on one file
"""

import itertools
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypedDict

import workloads
from lab import POSTGRES_URL
from langgraph.graph import START, StateGraph

PACKAGE = "langgraph"
VARIANTS = ["postgres", "sqlite"]
EMBEDDED = set(VARIANTS)
graphs = {}  # workload -> endless cycle of compiled graphs, one for each saver


class State(TypedDict):
    value: Any


def node(step):
    async def run(state):
        return {"value": await step(state["value"])}

    return run


async def first_model(state):
    return {"value": await workloads.model({"role": "user", "text": state["value"]})}


async def save(state):
    await workloads.save(state["value"])
    return {}


def chain(**nodes):
    return StateGraph(State).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def builders():
    step, crash_step = node(workloads.step), node(workloads.crash_step)
    conversation = chain(model=first_model, tool=node(workloads.tool), answer=node(workloads.model))
    return {
        "steps": chain(one=step, two=step, three=step),
        "crash": chain(one=crash_step, two=crash_step, three=crash_step),
        "prompt": chain(conversation=conversation.compile(), save=save),
    }


def start_server(lab):
    return lab.start_postgres() if lab.variant == "postgres" else f"SQLite {sqlite3.sqlite_version}, in process"


async def call(workload, workflow_id, arg):
    state = None if arg is None else {"value": arg}
    config = {"configurable": {"thread_id": workflow_id}}
    return (await next(graphs[workload]).ainvoke(state, config, durability="sync"))["value"]


@asynccontextmanager
async def worker(lab):
    async with AsyncExitStack() as stack:
        if lab.variant == "postgres":
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

            savers = [
                await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(POSTGRES_URL)) for _ in range(8)
            ]
        else:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            savers = [await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(str(lab.dir / "graph.db")))]
            await savers[0].conn.execute(f"PRAGMA synchronous={'FULL' if lab.fsync else 'OFF'}")
        await savers[0].setup()
        for workload, builder in builders().items():
            graphs[workload] = itertools.cycle([builder.compile(checkpointer=saver) for saver in savers])
        yield call


async def resume(workload, workflow_id, arg):
    """LangGraph resumes nothing by itself: the application must know the id and invoke it again."""
    return await call(workload, workflow_id, None)
