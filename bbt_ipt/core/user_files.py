"""Loads a function that the user names as FILE.py:FUNCTION."""

import runpy
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import lru_cache
from pathlib import Path
from typing import Any

from bbt_ipt.core.errors import BbtIptError, first_line, listed


def load_function(named: str) -> Callable[..., Any]:
    file, _, name = named.rpartition(":")
    if not (file.endswith(".py") and Path(file).is_file()):
        raise BbtIptError(f"{named} names no function. Write FILE.py:FUNCTION, with a file that exists.")
    defined = _run(Path(file).resolve(), Path(file).read_bytes())
    function = defined.get(name)
    if not callable(function):
        functions = (key for key, value in defined.items() if callable(value) and not key.startswith("_"))
        raise BbtIptError(f"{file} has no function {name!r}. It has {listed(functions) or 'none'}.")
    return function


@lru_cache(maxsize=16)
def _run(path: Path, content: bytes) -> dict[str, Any]:
    """Once for each content. As under `python FILE`, it can import the files beside it."""
    sys.path.insert(0, str(path.parent))
    try:
        with chdir(Path.cwd()):  # wherever the file goes, our own paths keep their meaning
            return runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:
        raise BbtIptError(
            f"{path.name} fails when it is run ({type(error).__name__}: {first_line(error)}). Mend it."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
