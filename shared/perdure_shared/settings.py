"""What a deployment can change, each as a `PERDURE_*` variable."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FilePath, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.values import durations


def _seconds(value: Any) -> float:
    try:
        return durations.seconds(value)
    except Refusal as refusal:
        raise ValueError(refusal.message.removeprefix("duration: ")) from None


Seconds = Annotated[float, BeforeValidator(_seconds)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PERDURE_", env_ignore_empty=True, frozen=True)

    nats_url: str = Field(default="nats://127.0.0.1:4222", repr=False)
    nats_user: str | None = None
    nats_password: SecretStr | None = None
    nats_creds: FilePath | None = None
    nats_nkey: FilePath | None = None
    nats_tls_ca: FilePath | None = None
    nats_tls_cert: FilePath | None = None
    nats_tls_key: FilePath | None = None
    nats_tls_first: bool = False
    nats_api: str = Field(default="$JS.API", pattern=r"^[\w$.-]+$")
    nats_wait: Seconds = 5
    nats_server: str | None = None
    # Lower case only: stream names are the namespace in upper case, and must not collide.
    namespace: str = Field(default="perdure", pattern=r"^[a-z][a-z0-9_-]{0,31}$")
    replicas: int = Field(default=1, ge=1, le=5)
    storage_bytes: int | None = Field(default=None, ge=100 * limits.MIB)
    sender: str = Field(default="local", min_length=1, max_length=64)
    tenant: str | None = Field(default=None, min_length=1, max_length=limits.TENANT_LENGTH)
    timeout: Seconds = Field(default=30, gt=0)
    model: str = "claude-sonnet-5-6"
    structured_output: Literal["auto", "tool"] = "auto"
    concurrency: int = Field(default=128, ge=1, le=100_000)
    sender_queue: int = Field(default=10_000, ge=1, le=1_000_000)
    lease: Seconds = Field(default=10, ge=0.5, le=3_600)
    grace: Seconds = 10
    cache_size: int = Field(default=2_048, ge=0)
    cache_bytes: int = Field(default=128 * limits.MIB, ge=0)
    index: Path | None = None
    console_url: str | None = Field(default=None, pattern=r"^https?://[\w.:\[\]-]+/?$")
    console_tokens: Path | None = None
    console_proxy_header: str | None = None
    console_proxies: str | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    log_format: Literal["text", "json"] = "text"

    @classmethod
    def load(cls, *, without: Iterable[str] = (), **given: Any) -> "Settings":
        """Read the environment, with `given` values first. A bad value is refused by its variable's name."""
        values: dict[str, Any] = dict.fromkeys(without)
        values |= {name: value for name, value in given.items() if value is not None}
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            message = problem["msg"].removeprefix("Value error, ")
            raise Refusal("invalid", f"PERDURE_{str(problem['loc'][0]).upper()}: {message}") from None

    @property
    def watchdog_seconds(self) -> float:
        return max(self.lease, limits.WATCHDOG_SECONDS)

    @property
    def servers(self) -> list[str]:
        return [url.strip() for url in self.nats_url.split(",")]

    @property
    def printable_url(self) -> str:
        return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", url) for url in self.servers)
