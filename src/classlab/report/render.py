"""Templates, with every value escaped."""

import base64
import unicodedata
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader

from classlab.cells import for_terminal

LABEL_COLUMNS, MOST_LABEL_COLUMNS = 18, 72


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
        "labels": _labels,
        "columns": _columns,
    }
    return environment


def _columns(text: str) -> float:
    """The width in small Latin letters. Chinese and Japanese characters take two."""
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1.5 if each.isupper() else 1 for each in text)


def _labels(names: list[str]) -> list[str]:
    """Short names that can still be told apart."""
    for columns in range(LABEL_COLUMNS, MOST_LABEL_COLUMNS + 1, 6):
        if len(set(labels := [_shorten(name, columns) for name in names])) == len(names):
            break
    return labels


def _shorten(text: str, columns: int) -> str:
    """Without its middle, because names often share their start."""
    text = for_terminal(text)  # XML has no way to hold control characters
    if _columns(text) <= columns:
        return text
    start, end = text[: (columns - 1) // 2], text[-(columns // 2) :]
    while _columns(start + end) >= columns:
        start, end = start[:-1], end[1:]
    return f"{start}…{end}"
