"""Failures as the user sees them: a cause and a remedy."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ClasslabError(Exception):
    """A failure whose message names the cause and the remedy, and so needs no traceback."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    if near := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(known[:30])}{' and more' * (len(known) > 30)}."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def explain(error: BaseException) -> str:
    """One or two lines about any failure."""
    if isinstance(error, ClasslabError):
        return str(error)
    places = "choose another place with hydra.run.dir=DIR (runs) or CLASSLAB_CACHE (the cache)"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full: {error}. Free some space, or {places}."
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return f"Cannot use {error.filename}: {error.strerror}. Change its permissions, or {places}."
    if isinstance(error, FileExistsError):
        return f"{error.filename} is a file, where a folder is needed. Move it, or {places}."
    signs = ("out of memory", "allocate memory", "bad_alloc")
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
        return "Out of memory. Lower data.batch_size or data.image_size, or choose a smaller model."
    if "more than 1 value per channel" in str(error):
        return "BatchNorm cannot learn from one image at a time. Raise data.batch_size."
    if isinstance(error, TypeError) and "'input' (position 1) must be Tensor" in str(error):
        return (
            f"A network may return only one tensor ({first_line(error)}). For GoogLeNet, add +model.aux_logits=false."
        )
    if "find_unused_parameters" in str(error):
        return "Under torchrun, every step must use all parameters. Remove the others, or set requires_grad=False."
    return f"{type(error).__name__}: {first_line(error)}"


@contextmanager
def explained() -> Iterator[None]:
    """Raise any failure as a `ClasslabError`, in the words that the command would use."""
    try:
        yield
    except ClasslabError:
        raise
    except Exception as error:
        raise ClasslabError(explain(error)) from error
