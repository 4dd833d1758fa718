"""Finds a saved subspace or run, in a folder or in a Hugging Face repository."""

import re
from pathlib import Path

from bbt_ipt.core.errors import BbtIptError, first_line, hub_advice
from bbt_ipt.core.quiet import quietly
from bbt_ipt.store.folders import is_unfinished


def locate(name: str | Path, record: str, what: str) -> Path:
    """The local folder that holds `record`."""
    path = Path(name)
    if path.name == record and path.is_file():
        return path.parent
    if (path / record).is_file():
        return path
    if is_unfinished(path):
        raise BbtIptError(f"{name} is not finished. Run its command again with --resume.")
    # A mistyped path under a folder that exists should not become a request to the hub.
    if path.exists() or path.parent.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)):
        raise BbtIptError(f"{name} is not a {what}: there is no {record} in it. Check the path.")
    return _download(str(name), record, what)


def _download(repository: str, record: str, what: str) -> Path:
    import huggingface_hub

    try:
        with quietly():
            huggingface_hub.hf_hub_download(repository, record)
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))
    except Exception as error:  # the hub's HTTP client raises types of its own
        raise BbtIptError(
            f"{repository} is neither a folder nor a hub repository with a {what} ({first_line(error)}). "
            + (hub_advice(error) or "Check the name.")
        ) from error
