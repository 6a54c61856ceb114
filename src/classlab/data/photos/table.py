"""A table of paths and labels, as spreadsheets save it."""

import csv
import io
import re
from pathlib import Path

from bs4 import UnicodeDammit

from classlab.data.photos.listing import Photo, as_label, split_named
from classlab.errors import ClasslabError
from classlab.terminal import warn

HEADINGS = {
    "path": r"((image|img|photo|picture|file)s?(file)?(path|name)?|path|fname)s?",
    "label": r"(label|class|category|target|species)(s|es|name)?",
    "split": r"split|set|subset|partition",
}

Line = tuple[int, list[str]]


def list_table(
    table: Path, columns: dict[str, str | None], encoding: str | None = None, folder: str = ""
) -> list[Photo]:
    """The table's rows. `columns` may name the path, label and split columns; otherwise their headings tell."""
    if not table.is_file() or table.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        hint = "For a folder, use data=folder." if table.is_dir() else "Check the path, or save the sheet as CSV."
        raise ClasslabError(f"{table} is not a CSV file. {hint}")
    text = UnicodeDammit(table.read_bytes(), [encoding] if encoding else [], user_encodings=["utf-8", "cp1252"])
    if text.original_encoding == "cp1252" and not encoding:
        warn(f"{table} is not UTF-8, and was read as Windows-1252. If names look wrong, set data.encoding.")
    header, lines = _find_header(table, text.unicode_markup or "", columns)
    places = {role: _matches(header, role, name) for role, name in columns.items()}
    for role, found in places.items():
        if len(found) > 1 or (columns[role] and not found):
            choices = ", ".join(header[place] for place in found or range(len(header)))
            raise ClasslabError(
                f"Which column of {table} is the {role}? "
                f"Rename the columns or, in training, set data.{role}_column to one of: {choices}."
            )

    photos, base = [], table.parent / Path(folder).expanduser()
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise ClasslabError(f"Line {number} of {table} has more cells than the header. Quote cells with commas.")
        cells = cells + [""] * (len(header) - len(cells))
        if cells[: len(header)] == header or cells[0].startswith("# "):
            continue
        name, label, split = (cells[places[role][0]] if places[role] else None for role in HEADINGS)
        photo = Photo(base / (name or "").replace("\\", "/"), as_label(label or ""), split_named(split or ""))
        if not name or not label:
            photo.problem = f"line {number} has no {'label' if name else 'path'}"
        elif split is not None and not photo.split:
            raise ClasslabError(f"Line {number} of {table} has the split '{split}'. Write train, val or test.")
        photos.append(photo)
    return photos


def _find_header(table: Path, text: str, columns: dict[str, str | None]) -> tuple[list[str], list[Line]]:
    """The first row that has a path and a label heading, under any delimiter, and the rows below it."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
        except csv.Error:
            continue
        for position, (_, cells) in enumerate(lines[:50]):
            if all(_matches(cells, role, columns[role]) for role in ("path", "label")):
                return cells, lines[position + 1 :]
    raise ClasslabError(
        f"{table} has no header row with a path and a label column. "
        "Add one (path,label) or, in training, name yours with data.path_column and data.label_column."
    )


def _matches(header: list[str], role: str, name: str | None) -> list[int]:
    def plain(heading: str) -> str:
        return re.sub(r"[\s_-]", "", heading).casefold()

    wanted = re.escape(plain(str(name))) if name else HEADINGS[role]
    return [place for place, heading in enumerate(header) if re.fullmatch(wanted, plain(heading))]
