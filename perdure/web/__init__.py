"""For a web application on ASGI, such as FastAPI or Starlette: a chat for the AI SDK's `useChat`, and errors."""

from perdure.web.chat import ai_sdk_messages, ai_sdk_response
from perdure.web.errors import error_response

__all__ = ["ai_sdk_messages", "ai_sdk_response", "error_response"]
