"""Brings what any release saved up to today's format, as it is read. No other module knows of older formats."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from bbt_ipt.core import files

RUN_FORMAT = 4
SUBSPACE_FORMAT = 3
CONFIG_FORMAT = 3
Document = dict[str, Any]

_SEALED_IN_A_RUN = ("method", "metric", "framing", "calibration", "confidence_quantiles", "z", "prompt_length")
_OF_FIRST_RELEASE = {"readout": False, "tune": "prompt"}


def run_seals(run: Document) -> dict[str, str]:
    """A digest of each field that decides predictions."""
    encoder = run.get("sentence_model")
    recipe = encoder.get("recipe") if isinstance(encoder, dict) else None
    return {name: files.digest(run.get(name)) for name in _SEALED_IN_A_RUN} | {"sentence_model": files.digest(recipe)}


def subspace_seals(subspace: Document) -> dict[str, str]:
    return {name: files.digest(subspace.get(name)) for name in ("templates", "model")}


def broken_seal(document: Document, seals: dict[str, str], sealed_since: int) -> str | None:
    """Checked on the document as it was written."""
    written = document.get("seals", None if document["format"] >= sealed_since else seals)
    return next((name for name in seals if not isinstance(written, dict) or written.get(name) != seals[name]), None)


def run(document: Document) -> Document:
    """A field that is missing or of the wrong type stays so, for validation to name it."""
    if document["format"] < 3:
        document = _run_to_3(document)
    return _run_to_4(document) if document["format"] < 4 else document


def _run_to_4(document: Document) -> Document:
    today: Document = document | {"format": 4}
    if isinstance(today.get("cost"), dict):
        today["cost"] = today["cost"] | {"own_memory_mb": 0.0}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        today["kept_start"] = _kept_its_start(today["history"])
    return today


def _kept_its_start(history: list[Document]) -> bool:
    """By the rule that chose then: the start's score was a floor, unless it was marked as none."""
    start, *others = history
    floor = start["dev_score"] if start.get("sets_a_floor", True) else -math.inf
    return not any(check["dev_score"] >= floor and check["dev_loss"] < start["dev_loss"] for check in others)


def _run_to_3(document: Document) -> Document:
    today = document | {"format": 3}
    config = today.get("config")
    if isinstance(config, dict):
        today["config"] = _OF_FIRST_RELEASE | {name: value for name, value in config.items() if name != "edition"}
    cost = today.get("cost")
    if isinstance(cost, dict):
        today["cost"] = cost | {"answers": 0}
    rungs = dict.fromkeys(("untuned", "untuned_readout", "tuned_readout")) | {"tuned": today.get("test_score")}
    ladder = today.get("ladder", rungs)
    if isinstance(ladder, dict):
        today["ladder"] = ladder | {"start": today.get("start_score")}
    return today | {"seals": run_seals(today)}


def subspace(document: Document) -> Document:
    if document["format"] == SUBSPACE_FORMAT:
        return document
    kind = "prompt" if document.get("prompt_length") else "adapter"
    return document | {"format": SUBSPACE_FORMAT, "kind": kind, "seals": subspace_seals(document)}


def config(document: Document) -> Document:
    """What unfinished work was begun with."""
    if document["format"] == 1:
        document = _OF_FIRST_RELEASE | document
    if document["format"] < 3 and "subspace" in document:
        return document | {"subspace": None, "subspace_checksum": document["subspace"]}
    return document


def changed_defaults(begun_with: Document) -> set[str]:
    """The settings whose defaults were others when this work was begun."""
    return {"max_tokens", "shots", "calibrate"} if begun_with.get("format", CONFIG_FORMAT) < 3 else set()


def void_work(begun_with: Document, work: Path) -> list[Path]:
    """The first release's runs framed their rows and began their prompts otherwise, so nothing of theirs applies."""
    is_void = begun_with.get("format") == 1 and "method" in begun_with and begun_with.get("edition", 1) == 1
    return list(work.iterdir()) if is_void else []
