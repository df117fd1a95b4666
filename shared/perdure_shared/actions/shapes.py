"""The query for an action's schemas, from which a form for an edit or for a result is made."""

from perdure_shared.actions.work import Actions
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.query_server import Query, Reply
from perdure_shared.errors import Refusal
from perdure_shared.wire.queries import ActionQuery


def action_query(known: Actions) -> dict[str, Query]:
    async def answer(query: ActionQuery, caller: Caller) -> Reply:
        if (action := known.get(query.action)) is None:
            raise Refusal("not_found", f"there is no action {query.action!r}")
        return {"input_schema": action.schema, "output_schema": action.output.schema_for_a_form()}

    return {"action": Query(ActionQuery, answer)}
