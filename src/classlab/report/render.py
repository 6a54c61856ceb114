"""Templates, with every value escaped."""

import base64
import unicodedata
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader

from classlab.cells import for_terminal


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("classlab.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "percent": lambda share, digits=1: f"{share:.{digits}%}",
        "thousands": lambda count: f"{count:,}",
        "svg_address": lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode(),
        "shorten": _shorten,
        "columns": _columns,
    }
    return environment


def _columns(text: str) -> int:
    """The width in Latin letters. Chinese and Japanese characters take two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _shorten(text: str, columns: int) -> str:
    text = for_terminal(text)  # XML has no way to hold control characters
    if _columns(text) <= columns:
        return text
    while _columns(text) >= columns:
        text = text[:-1]
    return f"{text}…"
