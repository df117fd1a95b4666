"""Functions of a module that imports `Context` only for its type checker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Optional

if TYPE_CHECKING:
    import perdure as pd
    from perdure import Context
    from perdure import Context as Ctx


def plain(ctx: Context) -> int:
    return ctx.attempt


def optional(ctx: Context | None = None) -> int:
    return ctx.attempt


def old_style(ctx: Optional[Context] = None) -> int:  # noqa: UP045
    return ctx.attempt


def renamed(ctx: Ctx | None = None) -> int:
    return ctx.attempt


def dotted(ctx: pd.Context | None = None) -> int:
    return ctx.attempt


def annotated(ctx: Annotated[Context, "of this call"]) -> int:
    return ctx.attempt
