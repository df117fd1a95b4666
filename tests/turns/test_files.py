"""`File`: images and PDFs in a turn's input, in a tool's result, and as a value of a workflow."""

import base64

import pytest
from pydantic import BaseModel

from perdure import Agent, File, PerdureError, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_shared import limits
from rig.messages_api import blocks, files, results, said, text, use
from turns.conftest import PDF, PNG, chat_with


class Claim(BaseModel):
    number: int
    scan: File


def bytes_of(block):
    return base64.b64decode(block["source"]["data"])


@pytest.mark.parametrize(
    ("name", "content", "media_type"),
    [
        ("claim.PDF", b"\xef\xbb\xbf\n%PDF-1.4", "application/pdf"),
        ("saved as.jpg", b"\x89PNG\r\n", "image/png"),
        ("no suffix", b"\xff\xd8\xff\xe0", "image/jpeg"),
        ("größe.bin", b"RIFF\0\0\0\0WEBPVP8", "image/webp"),
    ],
)
def test_its_type_comes_from_its_content_or_else_its_name(tmp_path, name, content, media_type):
    (tmp_path / name).write_bytes(content)

    file = File(tmp_path / name)

    assert (file.data, file.name, file.media_type) == (content, name, media_type)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda folder: File(folder / "missing.pdf"), "cannot read .*missing.pdf.*No such file"),
        (lambda folder: File(folder), "Is a directory"),
        (lambda folder: File(b""), "is empty"),
        (lambda folder: File(b"PK\3\4", name="claim.docx"), "'claim.docx' is of no known type"),
        (lambda folder: File(b"a,b", media_type="text/csv"), "of type 'text/csv'; a File is one of"),
        (lambda folder: File(b"%PDF-" + bytes(limits.VALUE_BYTES)), "larger than the limit"),
        (lambda folder: File(7), "give a path or bytes"),
    ],
)
def test_what_is_no_such_file_is_refused_by_name(tmp_path, make, problem):
    with pytest.raises(PerdureError, match=problem):
        make(tmp_path)


async def test_texts_and_files_make_one_message(rig, api):
    chat = await chat_with(rig, Agent("a"))

    await chat.run_turn(["Read this.", PDF, PNG])
    await chat.run_turn(PNG)

    words, document, image = api.requests[0]["messages"][0]["content"]
    assert (words, document["title"]) == (text("Read this."), "claim.pdf")
    assert (bytes_of(document), bytes_of(image)) == (PDF.data, PNG.data)
    assert len(blocks(api.requests[1], "image")) == 2


@pytest.mark.parametrize("kind", ["tool", "action"])
@pytest.mark.parametrize(
    ("output", "shown"),
    [
        (PNG, ["image"]),
        (["The scan.", PDF], ["The scan.", "document"]),
        (Claim(number=1, scan=PDF), ['{"number":1,"scan":"(file 1: claim.pdf)"}', "document"]),
    ],
    ids=["alone", "list", "field"],
)
async def test_a_tool_or_an_action_may_return_files(rig, api, kind, output, shown):
    agent = Agent("a")
    getattr(agent, kind)(name="fetch")(lambda: output)
    api.script(use("fetch"), "Seen.")

    await (await chat_with(rig, agent)).run_turn("Go")

    assert [part.get("text", part["type"]) for part in results(api.requests[1])[0]] == shown


async def test_a_file_is_not_shortened_and_is_no_reason_for_a_summary_nor_part_of_one(rig, api):
    big = File(b"%PDF-" + bytes(100_000))
    agent = Agent("a", compact_at=1000, tool_result_limit=100)
    agent.tool(name="fetch")(lambda: ["word " * 1000, big])
    chat = await chat_with(rig, agent)
    api.script(use("fetch"), "Seen.", "A summary.", "Fine.")

    await chat.run_turn("Go")
    await chat.run_turn("word " * 1000)

    words, document = results(api.requests[1])[0]
    assert len(words["text"]) < 200 and bytes_of(document) == big.data
    assert "(document)" in said(api.requests[2])[0] and len(str(api.requests[2])) < 2_000


async def test_a_file_is_a_value_of_a_workflow_and_goes_into_its_prompts(rig, api):
    def scan() -> File:
        return PNG

    @workflow(agent="a")
    async def assess(step: Step, claim: Claim) -> list[File]:
        photo = await step.do("scan", scan)
        await step.prompt("ask", ["Assess.", claim.scan, photo, await step.do("untyped", lambda: PNG)])
        return [claim.scan, photo]

    client = await rig.serve(Agent("a"), assess, cache_size=0)

    assert await (await client.start(assess, Claim(number=1, scan=PDF))).result() == [PDF, PNG]
    assert [bytes_of(block) for _, block in files(api.requests[0])] == [PDF.data, PNG.data, PNG.data]


async def test_a_sender_cannot_make_a_service_read_a_path(rig, tmp_path):
    (tmp_path / "secret.pdf").write_bytes(PDF.data)

    @workflow
    async def keep(step: Step, file: File) -> None: ...

    await rig.serve(keep)

    receipt = await rig.bare.command("workflow.keep.start", {"input": str(tmp_path / "secret.pdf")})
    assert receipt["error"]["code"] == "invalid"


async def test_the_largest_file_goes_in_and_comes_out_of_a_tool(rig):
    largest, seen = File(b"%PDF-" + bytes(limits.VALUE_BYTES - 5)), []

    def script(request):
        seen.append(len(bytes_of(list(files(vars(request)))[-1][1])))
        return "Read." if request.step else tool_call("fetch")

    agent = Agent("a", model=ScriptedModel(script))
    agent.tool(name="fetch")(lambda: largest)
    chat = await chat_with(rig, agent, lease=30)

    assert (await chat.run_turn(["Read this.", largest])).output == "Read."
    assert seen == [limits.VALUE_BYTES] * 2
    assert bytes_of((await chat.history())[0].content[1]) == largest.data


async def test_files_that_together_are_more_than_the_provider_takes_are_summarized_away(rig, api):
    large = File(b"%PDF-" + bytes(13 * limits.MIB))
    chat = await chat_with(rig, Agent("a"), lease=30)
    api.script("First read.", "A summary.", "Second read.")

    assert [(await chat.run_turn(["Read this.", large])).output for _ in "12"] == ["First read.", "Second read."]
    assert [it.status for it in api.rejections] == [413]
