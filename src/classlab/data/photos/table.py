"""A table of paths and labels, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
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
# Headings of true-or-false columns, as fastai's `is_valid`, with the splits for true and for false.
FLAGS = {
    r"(is)?val(id|idation)?": ("val", "train"),
    r"(is)?test": ("test", "train"),
    r"(is)?train(ing)?(image)?": ("train", "test"),
}
TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}

Line = tuple[int, list[str]]


def list_table(
    table: Path,
    columns: dict[str, str | None],
    encoding: str | None = None,
    folder: str = "",
    lenient: bool = False,
    new_run: bool = False,
) -> list[Photo]:
    """The table's rows. `columns` may name the path, label and split columns; otherwise their headings tell.

    Unless `lenient`, a split column is also known by its cells, and a wrong encoding or an open quote is refused.
    """
    if not table.is_file() or table.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        hint = "For a folder, use data=folder." if table.is_dir() else "Check the path, or save the sheet as CSV."
        raise ClasslabError(f"{table} is not a CSV file. {hint}")
    header, lines = _find_header(table, _text(table, encoding, lenient), columns, lenient)
    places = {role: _matches(header, role, name) for role, name in columns.items()}
    if not (places["split"] or columns["split"] or lenient):
        others = (place for place in range(len(header)) if place not in places["path"] + places["label"])
        places["split"] = [place for place in others if _holds_splits(lines, place, new_run)]
    if new_run and not (places["split"] or columns["split"]):
        _refuse_unnamed_flag(table, header, lines)
    for role, found in places.items():
        if len(found) > 1 or (columns[role] and not found):
            choices = ", ".join(header[place] for place in found or range(len(header)))
            raise ClasslabError(
                f"Which column of {table} is the {role}? "
                f"Rename the columns or, in training, set data.{role}_column to one of: {choices}."
            )

    meanings = _flagged(header[places["split"][0]]) if places["split"] else None
    photos, base = [], table.parent / Path(folder).expanduser()
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise ClasslabError(f"Line {number} of {table} has more cells than the header. Quote cells with commas.")
        cells = cells + [""] * (len(header) - len(cells))
        if cells[: len(header)] == header or cells[0].startswith("# "):
            continue
        name, label, split = (cells[places[role][0]] if places[role] else None for role in HEADINGS)
        if meanings and split and split.lower() in TRUTHS:
            split = meanings[not TRUTHS[split.lower()]]
        photo = Photo(base / (name or "").replace("\\", "/"), as_label(label or ""), split_named(split or ""))
        if not name or not label:
            photo.problem = f"line {number} has no {'label' if name else 'path'}"
        elif split is not None and not photo.split:
            raise ClasslabError(f"Line {number} of {table} has the split '{split}'. Write train, val or test.")
        photos.append(photo)
    return photos


def _text(table: Path, encoding: str | None, lenient: bool) -> str:
    data = table.read_bytes()
    if encoding and not lenient:
        try:
            data.decode(encoding)  # UnicodeDammit would pass over it
        except (LookupError, UnicodeError) as error:
            raise ClasslabError(
                f"Cannot read {table} with data.encoding={encoding} ({error}). Correct it, or leave it out."
            ) from None
    text = UnicodeDammit(data, [encoding] if encoding else [], user_encodings=["utf-8", "cp1252"])
    if text.original_encoding == "cp1252" and not encoding:
        warn(f"{table} is not UTF-8, and was read as Windows-1252. If names look wrong, set data.encoding.")
    return text.unicode_markup or ""


def _find_header(table: Path, text: str, columns: dict[str, str | None], lenient: bool) -> tuple[list[str], list[Line]]:
    """The first row that has a path and a label heading, under any delimiter, and the rows below it."""

    def is_header(cells: list[str]) -> bool:
        return all(_matches(cells, role, columns[role]) for role in ("path", "label"))

    problem = ClasslabError(
        f"{table} has no header row with a path and a label column. "
        "Add one (path,label) or, in training, name yours with data.path_column and data.label_column."
    )
    for delimiter in ",;\t|":
        rows = _rows(table, text, delimiter, lenient)
        try:
            header = next((cells for _, cells in islice(rows, 50) if is_header(cells)), None)
        except ClasslabError as error:  # the quotes may pair up under another delimiter
            problem = error
            continue
        if header:
            return header, list(rows)
    raise problem


def _rows(table: Path, text: str, delimiter: str, lenient: bool) -> Iterator[Line]:
    lines = io.StringIO(text.rstrip(), newline="").readlines()
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for row in reader:
            # Only a row of several lines can swallow others, and strictness would also refuse `"cat" ,`.
            if reader.line_num > start + 1 and not lenient:
                unpadded = (re.sub(r'" +', '"', line) for line in lines[start : reader.line_num])
                list(csv.reader(unpadded, reader.dialect, strict=True))
            if any(cells := [cell.strip() for cell in row]):
                yield start + 1, cells
            start = reader.line_num
    except csv.Error:
        raise ClasslabError(
            f'Line {start + 1} of {table} opens a quote (") that is not closed. Close or remove it.'
        ) from None


def _holds_splits(lines: list[Line], place: int, new_run: bool) -> bool:
    """Most cells are enough, so that a blank or mistyped one is refused and does not hide the column."""
    splits = [split for _, cells in lines if cells[place:] and (split := split_named(cells[place]))]
    # The rest of a column of `Training` may be `PublicTest`, which a new run must refuse and not train on.
    has_others = len(set(splits)) > 1 or (new_run and len(splits) < len(lines))
    if "train" in splits:
        return has_others and len(splits) > len(lines) / 2
    # Likewise where only the held-out rows are marked.
    return new_run and has_others and 0 < len(splits) == sum(any(cells[place : place + 1]) for _, cells in lines)


def _refuse_unnamed_flag(table: Path, header: list[str], lines: list[Line]) -> None:
    """Only its author knows whether `is_valid` marks validation images or sound ones."""
    for place, heading in enumerate(header):
        if _flagged(heading) and {True, False} <= {TRUTHS.get(row[place].lower()) for _, row in lines if row[place:]}:
            raise ClasslabError(
                f"The column {heading} of {table} may mark held-out images. "
                f"If it does, set data.split_column={heading.replace(' ', '_')}; if not, rename it."
            )


def _flagged(heading: str) -> tuple[str, str] | None:
    return next((splits for pattern, splits in FLAGS.items() if re.fullmatch(pattern, _plain(heading))), None)


def _matches(header: list[str], role: str, name: str | None) -> list[int]:
    wanted = re.escape(_plain(str(name))) if name else HEADINGS[role]
    return [place for place, heading in enumerate(header) if re.fullmatch(wanted, _plain(heading))]


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).casefold()
