"""Markdown from a model, as HTML that can load nothing and run nothing."""

from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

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


# Without its rule, an image is a link.
_markdown = _Markdown("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"]).disable("image")
_markdown.add_render_rule("link_open", _link)
_markdown.add_render_rule("heading_open", _heading)
_markdown.add_render_rule("heading_close", _heading)
_markdown.add_render_rule("th_open", _cell)
_markdown.add_render_rule("td_open", _cell)


def to_html(text: str) -> str:
    return str(_markdown.render(text))
