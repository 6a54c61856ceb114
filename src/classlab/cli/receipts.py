"""An output file may be replaced only while it is as classlab wrote it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from classlab.errors import ClasslabError
from classlab.files import cache_folder, content_digest, write_text


@dataclass(frozen=True)
class Receipts:
    """The digest of what was last written to each path, kept in the cache."""

    folder: str
    content: str

    def keep(self, output: Path) -> None:
        with suppress(OSError):  # writing the output needs no cache
            write_text(self._path(output), content_digest(output))

    def require_replaceable(self, output: Path) -> None:
        with suppress(OSError):
            if self._path(output).read_text() == content_digest(output):
                return
        if output.is_file() and output.stat().st_size:
            raise ClasslabError(
                f"{output} may hold your corrections, or something other than {self.content}: "
                "the cache has no record of it as it is now. Delete it, or choose another --output."
            )

    def _path(self, output: Path) -> Path:
        return cache_folder(self.folder) / hashlib.sha256(bytes(output.resolve())).hexdigest()


PREDICTIONS = Receipts("predictions", "predictions")
COMPARISONS = Receipts("comparisons", "a comparison")
