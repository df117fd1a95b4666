"""Programs are written against these names and signatures, so a line of the fixture may be added but never changed.

`python -m docs.test_public_names` prints them.
"""

import ast
import dataclasses
import inspect
import re
import typing

import typer.main
from pydantic import BaseModel

import perdure
import perdure.testing
import perdure.web
from perdure.cli.main import cli
from perdure_shared.actions.action import Action, ActionOptions
from perdure_shared.client import conversation, lists, run, schedule, submission, sync_handles
from perdure_shared.wire import replies
from rig.processes import ROOT

# What users are handed, and never make.
HANDED = [
    *(run.RunHandle, conversation.ConversationHandle, schedule.ScheduleHandle),
    *(submission.SubmissionHandle, submission.TurnResult, submission.TurnStream),
    *(sync_handles.SyncRunHandle, sync_handles.SyncConversationHandle),
    *(sync_handles.SyncSubmissionHandle, sync_handles.SyncScheduleHandle),
    *(lists.Window, lists.RunFilters, lists.SubmissionFilters, ActionOptions),
    *(
        it
        for it in vars(replies).values()
        if inspect.isclass(it) and it.__module__ == replies.__name__ and it.model_fields
    ),
]
# For Perdure's other modules, and in no page of the docs.
INTERNAL = {
    "App": {"actions_for_workflows", "agents_elsewhere", "check"},
    "AskUser": {"bind", "definition", "repeatable"},
    "Budget": {"less", "objection", "of"},
    "Claude": {"body", "renamed", "use"},
    "Limit": {"address"},
    "OpenAICompatible": {"body"},
    "ServerTool": {"bind", "definition", "repeatable"},
    "MCPServer": {"call", "close", "tools"},
    "Price": {"of"},
    "Retry": {"pause_after"},
    **{channel: {"check", "send", "send_to_the_rest"} for channel in ("Email", "NatsSubject", "Slack", "Webhook")},
}


def signature(fn):
    """Without annotations, which no caller depends on."""
    parameters = [it for it in inspect.signature(fn).parameters.values() if it.name != "self" and it.name[0] != "_"]
    plain = inspect.Signature([it.replace(annotation=it.empty) for it in parameters])
    return re.sub(r" at 0x\w+", "", str(plain)) + " async" * inspect.iscoroutinefunction(fn)


def members(cls):
    name, ours = cls.__name__, [it for it in cls.__mro__ if it.__module__.startswith("perdure")]
    if issubclass(cls, BaseModel) or typing.is_typeddict(cls):
        fields = list(getattr(cls, "model_fields", None) or cls.__annotations__)
        yield f"{name} has {', '.join(fields)}"
    else:
        fields = [it.name for it in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        if cls not in HANDED or fields:
            bases = "".join(f" < {it.__name__}" for it in ours[1:] if it.__name__ in perdure.__all__)
            yield f"{name}{signature(cls.__init__) if cls not in (perdure.Model, perdure.Step) else ''}{bases}"
    for member in sorted({key for it in ours for key in vars(it)} - {"model_config", *fields, *INTERNAL.get(name, ())}):
        value = getattr(cls, member, None) if member[0] != "_" else None
        if value is not None:
            shown = signature(value) if callable(value) else f" = {value!r}" if isinstance(value, str) else ""
            yield f"{name}.{member}{shown}"


def commands(command, words):
    for name, inner in getattr(command, "commands", {}).items():
        yield " ".join([*words, name, *(word for it in inner.params for word in (*it.opts, *it.secondary_opts))])
        yield from commands(inner, [*words, name])


def surface():
    exported = [getattr(module, name) for module in (perdure, perdure.testing, perdure.web) for name in module.__all__]
    for it in dict.fromkeys([*exported, *HANDED]):
        yield from members(it) if inspect.isclass(it) else [f"{it.__name__}{signature(it)}"]
    yield from (f"Action.{name}{signature(getattr(Action, name))}" for name in ("check", "reconcile"))
    yield from commands(typer.main.get_command(cli), ["perdure"])


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == (ROOT / "tests" / "fixtures" / "public-names.txt").read_text().splitlines()


def undocumented(cls):
    """Reads the class's source, since `__doc__` may be one that a dataclass made up."""
    if not ast.get_docstring(ast.parse(inspect.getsource(cls)).body[0]):
        yield cls.__name__
    names = {key for it in cls.__mro__ if it.__module__.startswith("perdure") for key in vars(it) if key[0] != "_"}
    for name in sorted(names - INTERNAL.get(cls.__name__, set())):
        value = getattr(cls, name, None)
        if (inspect.isroutine(value) or isinstance(value, property)) and not inspect.getdoc(value):
            yield f"{cls.__name__}.{name}"


def test_every_public_name_has_a_docstring():
    exported = [getattr(module, name) for module in (perdure, perdure.testing, perdure.web) for name in module.__all__]
    missing = []
    for it in dict.fromkeys([*exported, *HANDED, Action.check, Action.reconcile]):
        if inspect.isclass(it):
            missing += undocumented(it)
        elif not inspect.getdoc(it):
            missing.append(it.__qualname__)
    assert not missing, f"These have no docstring: {', '.join(missing)}"


if __name__ == "__main__":
    print(*surface(), sep="\n")
