"""Markdown from a model, as HTML that can load nothing and run nothing."""

import asyncio
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

_KEPT_CHARACTERS = 16_000_000
_KEPT_SECONDS = 600  # so what is erased leaves memory too
_SCHEMES = ("http://", "https://", "mailto:")  # not the console's own addresses, as a link may sign in


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.strip().lower().startswith(_SCHEMES)


def _link(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> Any:
    link = tokens[index]
    link.attrs |= {"rel": "noreferrer nofollow", "target": "_blank", "title": link.attrs["href"]}
    return renderer.renderToken(tokens, index, options, env)


def _heading(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> Any:
    """Below the page's own."""
    tokens[index].tag = f"h{min(int(tokens[index].tag[1]) + 2, 6)}"
    return renderer.renderToken(tokens, index, options, env)


def _cell(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> Any:
    """The page's policy allows no `style`."""
    if style := tokens[index].attrs.pop("style", None):
        tokens[index].attrs["class"] = str(style).removeprefix("text-align:")
    return renderer.renderToken(tokens, index, options, env)


def _parser() -> MarkdownIt:
    """Without its rule, an image is a link. And a reference would let a short text repeat a long address."""
    parser = _Markdown("commonmark", {"html": False, "breaks": True}).enable("strikethrough")
    parser.disable(["image", "reference"])
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("heading_open", _heading)
    parser.add_render_rule("heading_close", _heading)
    parser.add_render_rule("th_open", _cell)
    parser.add_render_rule("td_open", _cell)
    return parser


_PLAIN = _parser()
_WITH_TABLES = _parser().enable("table")


def to_html(text: str) -> str:
    """A table's short rows are filled up, so one with more cells than the text has characters is left as it is."""
    paragraphs = [it.splitlines() for it in text.split("\n\n") if "|" in it]
    cells = sum(len(lines) * max(line.count("|") for line in lines) for lines in paragraphs)
    return str((_WITH_TABLES if cells <= len(text) else _PLAIN).render(text))


class Rendered:
    """What was rendered lately, since a page that keeps itself current asks for the same again and again."""

    def __init__(self) -> None:
        self._html: dict[str, str] = {}
        self._characters = 0
        self._expiry: asyncio.TimerHandle | None = None

    def __contains__(self, text: str) -> bool:
        return text in self._html

    def html_of(self, text: str) -> str:
        if text not in self._html:
            if self._characters > _KEPT_CHARACTERS:
                self._forget()
            self._expiry = self._expiry or asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._forget)
            self._html[text] = to_html(text)
            self._characters += len(text) + len(self._html[text])
        return self._html[text]

    def _forget(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._html = {}
        self._characters = 0
        self._expiry = None
