"""What an error of the Messages API means. Its code and its paths decide; its wording only where it has neither."""

import re
from typing import Any

from perdure_agent.models.blocks import Place
from perdure_agent.models.failures import Rejected, by_status, linked_files
from perdure_agent.models.model import ModelError, ModelRequest
from perdure_shared.domain.usage import Usage

# An error in mid-stream has the status 200, so its type stands for one.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "throttlingException": 429,
    "overloaded_error": 529,
}
_BILLING = {
    "contract_spend_limit_reached",
    "enforced_spend_limit_reached",
    "linked_billing_required",
    "linked_organization_billing_unavailable",
    "linked_organization_spend_limit_reached",
    "user_profile_billing_not_authorized",
    "user_profile_not_billable",
}
_TOO_MUCH = {
    "document_text_limit_exceeded",
    "request_body_too_large_after_decoding",
    "request_json_values_limit_exceeded",
}
_SOURCE_AT_FAULT = {
    "file_expired": "file_id",
    "organization_media_urls_disabled": "url",
    "organization_url_fetch_disabled": "url",
}
_OF_THE_SETTINGS = {"inference_geo_required", "tool_name_conflict", "available_tools_limit_exceeded"}

_NO_MONEY = re.compile(r"you have reached your specified|credit balance is too low", re.IGNORECASE)
_TOO_LONG = re.compile(r"too long|context window|context limit", re.IGNORECASE)
_OF_THE_FORMAT = re.compile(r"output[_ ](config|format)|schema|grammar", re.IGNORECASE)
_PATH = re.compile(r"messages\.(\d+)\.content\.(\d+)(?:(?:\.tool_result)?\.content\.(\d+))?")
_FIELD = re.compile(r"([a-z_]+)[\w.]*: ")


def classify(error: Any, request: ModelRequest, usage: Usage | None) -> ModelError:
    text = str(error.api_message or error.message)
    status = _STATUS_OF_TYPE.get(error.type, 500) if error.status_code == 200 else error.status_code
    message = f"{error.type or status}: {text}"
    if error.error_code in _BILLING or (status == 400 and _NO_MONEY.search(text)):
        return ModelError(message, code="billing", usage=usage)
    failure = by_status(message, status, error.response.headers, usage)
    if failure.transient:
        return failure
    if places := _places(error, text, request):
        return Rejected(message, places, usage)
    if error.error_code in _TOO_MUCH or (status == 400 and _TOO_LONG.search(text)):
        return ModelError(message, code="context_overflow", usage=usage)
    if status == 400 and request.output_schema and _OF_THE_FORMAT.search(text):
        return ModelError(message, code="output_unsupported", usage=usage)
    field = found[1] if (found := _FIELD.match(text)) else None
    is_of_a_setting = field in ("model", "max_tokens", "system", "tools", *request.options) and field != "container"
    if status == 400 and (is_of_a_setting or error.error_code in _OF_THE_SETTINGS):
        return Rejected(message, [], usage)
    if status == 404 and "container" in request.options and "container" in text.lower():
        return ModelError(message, code="invalid_request", usage=usage)
    return failure


def _places(error: Any, text: str, request: ModelRequest) -> list[Place]:
    matches = [_PATH.match(str(path)) for path in getattr(error.details, "paths", None) or [text]]
    if places := [tuple(int(number) for number in it.groups() if number is not None) for it in matches if it]:
        return places
    source = _SOURCE_AT_FAULT.get(error.error_code)
    quoted = linked_files(request, lambda link, file: link in text)
    return quoted or linked_files(request, lambda link, file: source in file["source"])
