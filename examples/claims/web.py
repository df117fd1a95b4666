"""The FastAPI application. It holds one connection, and acts over it as whoever has signed in."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from database import Claim, Database
from desk import desk
from fastapi import Body, Depends, FastAPI, Form, HTTPException, Request, Response, UploadFile
from fastapi.responses import FileResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from intake import Upload, intake

from people import PEOPLE, TENANTS
from perdure import Approval, Client, ConversationHandle, File, PerdureError
from perdure.web import ai_sdk_messages, ai_sdk_response, error_response


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with Client(sender="web") as api.state.client:
        api.state.db = Database()
        yield


api = FastAPI(title="Claims", lifespan=lifespan)
api.add_exception_handler(PerdureError, error_response)


def signed_in(credentials: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> str:
    """Any password will do. Your own sign-in goes here."""
    if credentials.username not in PEOPLE:
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
    return credentials.username


User = Annotated[str, Depends(signed_in)]


def as_the_user(request: Request, user: User) -> Client:
    return request.app.state.client.acting_as(user)


AsUser = Annotated[Client, Depends(as_the_user)]


def conversation_about(customer: str, user: User, client: AsUser) -> ConversationHandle:
    return client.conversation(desk, f"{user} on {customer}")


Chat = Annotated[ConversationHandle, Depends(conversation_about)]


@api.get("/")
def page(user: User) -> Response:
    return FileResponse(Path(__file__).with_name("index.html"))


@api.post("/claims", status_code=202)
async def upload(id: Annotated[str, Form()], customer: Annotated[str, Form()], pdf: UploadFile, client: AsUser) -> None:
    await client.start(intake, Upload(customer=customer, document=File(await pdf.read(), name=pdf.filename)), id=id)


@api.get("/claims", response_model=None)
def claims(request: Request, user: User) -> list[Claim]:
    return request.app.state.db.find(Claim, TENANTS[user])


@api.post("/nightly", status_code=202)
async def run_the_batch_now(user: User, client: AsUser) -> None:
    await client.schedule(f"nightly-{TENANTS[user]}").trigger()


@api.get("/approvals")
async def approvals(client: AsUser) -> list[Approval]:
    return await client.approvals()


@api.post("/approvals")
async def decide(id: Annotated[str, Body()], approved: Annotated[bool, Body()], client: AsUser) -> None:
    await (client.approve(id) if approved else client.reject(id))


@api.get("/chat/{customer:path}/{id}/stream")
async def resume(chat: Chat) -> Response:
    return ai_sdk_response(chat)


@api.get("/chat/{customer:path}")
async def earlier_messages(chat: Chat) -> list[dict[str, Any]]:
    return await ai_sdk_messages(chat)


@api.post("/chat/{customer:path}")
async def say(customer: str, body: dict[str, Any], chat: Chat) -> Response:
    return ai_sdk_response(chat, body, metadata={"customer": customer})
