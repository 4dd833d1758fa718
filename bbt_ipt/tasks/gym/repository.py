"""Data files of one commit, through git. Nothing is checked out, so none of a repository's code reaches the disk."""

import os
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.tasks.gym.catalogue import Source

_HOST = "https://github.com"
_SECONDS = 1800


class Repository:
    """A clone under `clones` if there is one. Otherwise only the files that are read are fetched, into `kept`."""

    def __init__(self, source: Source, kept: Path, clones: Path | None) -> None:
        self._source = source
        name = source.repository.partition("/")[2]
        self._unreachable: BbtIptError | None = None
        self._is_clone = clones is not None and (clones / name).is_dir()
        self._folder = clones / name if clones and self._is_clone else kept / name

    def read(self, paths: Sequence[str]) -> list[str]:
        """The texts of those files that exist."""
        if self._unreachable:
            raise self._unreachable
        blobs = [self._blobs[path] for path in paths if path in self._blobs]
        if not blobs:
            raise BbtIptError(f"{self._source.repository} has no {paths[0]}. Check the clone.")
        if not self._is_clone:  # git would otherwise make a connection for each
            self._fetch(*blobs)
        return [self._git("cat-file", "blob", blob).decode() for blob in blobs]

    @cached_property
    def _blobs(self) -> dict[str, str]:
        if not self._is_clone:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._git("init", "--bare", "--quiet")
            self._git("config", "remote.origin.url", f"{_HOST}/{self._source.repository}")
            self._fetch("--depth=1", self._source.commit)
        listing = self._git("ls-tree", "-r", "-z", self._source.commit).decode(errors="replace")
        entries = (line.partition("\t") for line in listing.split("\0") if line)
        return {path: about.split()[2] for about, _, path in entries}

    def _fetch(self, *wanted: str) -> None:
        options = ("--quiet", "--no-tags", "--filter=blob:none")
        try:
            self._git("-c", "fetch.negotiationAlgorithm=noop", "fetch", *options, "origin", *wanted)
        except BbtIptError as error:
            self._unreachable = error  # so that its other tasks don't each wait for the network
            raise

    def _git(self, *arguments: str) -> bytes:
        environment = os.environ | {"GIT_TERMINAL_PROMPT": "0", "GIT_CEILING_DIRECTORIES": str(self._parent)}
        command = ["git", "-C", str(self._folder), *arguments]
        try:
            return subprocess.run(command, capture_output=True, check=True, env=environment, timeout=_SECONDS).stdout
        except FileNotFoundError as error:
            raise BbtIptError("get-tasks needs git. Install it.") from error
        except subprocess.SubprocessError as error:
            cause = first_line(OSError((getattr(error, "stderr", None) or b"no answer").decode(errors="replace")))
            fix = f"Fetch its commit {self._source.commit}" if self._is_clone else "Check the network, or give --clones"
            raise BbtIptError(f"Cannot read {self._source.repository} ({cause}). {fix}.") from error

    @property
    def _parent(self) -> Path:
        """git must not take the folder for a part of the user's own repository."""
        return self._folder.resolve().parent
