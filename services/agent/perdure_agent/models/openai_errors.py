"""What an error of a Chat Completions server means. OpenAI gives codes; of the others, often only the wording tells."""

import re
from typing import Any

from perdure_agent.models.failures import Rejected, by_status, linked_files
from perdure_agent.models.model import ModelError, ModelRequest
from perdure_shared.domain.usage import Usage

_BILLING = {"insufficient_quota", "billing_hard_limit_reached", "billing_not_active"}
_TOO_MUCH = {"context_length_exceeded", "exceed_context_size_error"}
_STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "rate_limit_exceeded": 429}

_TOO_LONG = re.compile(r"context (length|size|window)|maximum model length|request too large", re.IGNORECASE)
_OF_THE_FORMAT = re.compile(r"response_format|schema|grammar", re.IGNORECASE)
_OF_A_FILE = re.compile(r"(image|audio) input|unsupported content|failed to (load|download)", re.IGNORECASE)


def classify(error: Any, request: ModelRequest, usage: Usage | None) -> ModelError:
    text = str(error.body.get("message") or error.message) if isinstance(error.body, dict) else error.message
    response = getattr(error, "response", None)
    labels = {error.code, error.type}
    status = _status_in_mid_stream(error) if response is None else response.status_code
    message = f"{error.type or status}: {text}"
    if labels & _BILLING:
        return ModelError(message, code="billing", usage=usage)
    if labels & _TOO_MUCH or _TOO_LONG.search(text):
        return ModelError(message, code="context_overflow", usage=usage)
    places = linked_files(request, lambda link, file: link in text)
    if status in (404, 500) and (places or _OF_A_FILE.search(text)):  # how local servers refuse a file
        status = 400
    failure = by_status(message, 529 if status == 503 else status, response.headers if response else {}, usage)
    if failure.code != "invalid_request":
        return failure
    if places:
        return Rejected(message, places, usage)
    if request.output_schema and _OF_THE_FORMAT.search(f"{error.param} {text}"):
        return ModelError(message, code="output_unsupported", usage=usage)
    field = re.split(r"[.\[]", str(error.param))[0]
    is_of_a_setting = field in ("model", "max_completion_tokens", "stream_options", "tools", *request.options)
    return Rejected(message, [], usage) if is_of_a_setting else failure


def _status_in_mid_stream(error: Any) -> int:
    """vLLM and llama.cpp give it as the code."""
    if re.fullmatch(r"[45][0-9][0-9]", error.code or ""):
        return int(error.code)
    return _STATUS_OF_TYPE.get(error.code) or _STATUS_OF_TYPE.get(error.type, 500)
