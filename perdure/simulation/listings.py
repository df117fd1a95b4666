"""At rest, the lists say of each run and submission what its own status says, and show it to its owner."""

from collections.abc import Iterator, Mapping
from contextlib import closing

from pydantic_core import from_json

from perdure.audit.facts import Facts
from perdure.simulation.console_pages import wrong_offers, wrong_steps
from perdure_agent.conversation.conversation import Conversation
from perdure_console.index import Index
from perdure_console.runs.timelines import read_afresh
from perdure_shared.errors import Failure
from perdure_shared.values.json import Json, dumps
from perdure_shared.world import World
from perdure_workflow.run import Run
from perdure_workflow.status import status_of

_Item = tuple[str, ...]

_PENDING = "FROM asks WHERE status = 'pending' AND kind ="
_QUERIES = {
    "run": "SELECT tenant, name, id, '', owner, status, error FROM runs",
    "submission": "SELECT tenant, name, conversation, id, owner, status, error FROM submissions",
    "approval": f"SELECT tenant, name, id, '', owner, status, NULL {_PENDING} 'approval'",
    "question": f"SELECT tenant, name, id, '', owner, status, NULL {_PENDING} 'question'",
    "doubt": f"SELECT tenant, name, ref, '', owner, 'open', NULL {_PENDING} 'doubt'",
}


async def disagreements(world: World, facts: Mapping[str, Facts]) -> list[str]:
    listed: dict[_Item, Json] = {}
    with closing(Index(world, None)) as index:
        await index.catch_up()
        for kind, query in _QUERIES.items():
            for *place, owner, status, error in index.db.execute(query):
                listed[kind, *place] = owner, status, from_json(error or "null")
        on_pages = [problem for it in facts.values() for problem in wrong_offers(index.db, it.aggregate)]
    for run in (it.aggregate for it in facts.values() if isinstance(it.aggregate, Run) and it.aggregate.start):
        on_pages += wrong_steps(await read_afresh(world, run.address), run)
    true = {item: said for it in facts.values() for item, said in _statuses(it)}
    return on_pages + [
        f"{' '.join(item).strip()} is listed as {listed.get(item)}, but its own status is {true.get(item)}"
        for item in sorted(listed.keys() | true.keys())
        if listed.get(item) != true.get(item)
    ]


def _statuses(facts: Facts) -> Iterator[tuple[_Item, Json]]:
    aggregate = facts.aggregate
    tenant = aggregate.address.tenant or ""
    name = aggregate.address.name
    owner = aggregate.owner

    def said(status: str, error: Failure | None = None) -> Json:
        return owner, status, from_json(dumps(error))

    for approval in aggregate.approvals.pending:
        yield ("approval", tenant, name, approval, ""), said("pending")
    if isinstance(aggregate, Run) and aggregate.start is not None:
        run = status_of(aggregate, 0)
        yield ("run", tenant, name, aggregate.id, ""), said(run.status, run.error)
    elif isinstance(aggregate, Conversation):
        for asked in aggregate.agenda.questions.values():
            yield ("question", tenant, name, asked.question, ""), said("pending")
        for submission in aggregate.submissions.values():
            if submission.submitted is not None:
                view = aggregate.view(submission, facts.last_at)
                yield ("submission", tenant, name, aggregate.id, submission.id), said(view.status, view.error)
    if isinstance(aggregate, Run | Conversation):
        for call in aggregate.actions.open.values():
            if call.doubt is not None:
                yield ("doubt", tenant, name, call.ref, ""), said("open")
