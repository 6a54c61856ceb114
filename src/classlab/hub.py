"""Downloads from the Hugging Face hub, or from the mirror in HF_ENDPOINT."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from classlab.errors import ClasslabError, first_line
from classlab.files import cache_folder


@contextmanager
def _reachable(what: str, by_hand: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class
        if isinstance(error, OSError) and error.filename:  # our disk, not their server
            raise
        raise ClasslabError(
            f"Could not download {what}: {first_line(error).rstrip('.')}.\n"
            f"Set HF_ENDPOINT to a mirror, or download by hand and {by_hand}."
        ) from error


def list_files(repo: str, revision: str | None, by_hand: str) -> list[str]:
    from huggingface_hub import HfApi

    with _reachable(f"the train-*.parquet and test-*.parquet files of huggingface.co/datasets/{repo}", by_hand):
        info = HfApi().dataset_info(repo, revision=revision, timeout=10)
    return [file.rfilename for file in info.siblings or []]


def download(repo: str, name: str, by_hand: str, kind: str = "model", revision: str | None = None) -> Path:
    """The file's path in the cache. A file that is already there costs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    folder = cache_folder("downloads")
    with FileLock(folder / f"{repo.replace('/', '--')}.lock"):
        if isinstance(found := try_to_load_from_cache(repo, name, folder, revision, kind), str):
            return Path(found)
        with _reachable(f"{name} from huggingface.co/{'datasets/' * (kind == 'dataset')}{repo}", by_hand):
            return Path(hf_hub_download(repo, name, repo_type=kind, revision=revision, cache_dir=folder))
