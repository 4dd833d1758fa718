"""Tasks from outside the gym: short word tasks, and real requests that become JSON records."""

import json
from typing import NamedTuple

import numpy as np

from bbt_ipt.core import files
from experiments.jobs.records import SOURCES

Pair = tuple[str, str]

FOR_CHOOSING = {
    "antonym": "Give the opposite.",
    "english-spanish": "Translate into Spanish.",
    "country-capital": "Give the capital.",
}
WORD_TASKS = {
    "english-french": "Translate into French.",
    "synonym": "Give a synonym.",
    "present-past": "Give the past tense.",
    "country-currency": "Give the currency.",
    "landmark-country": "Give the country.",
    "product-company": "Give the maker.",
    "capitalize_first_letter": "Give the first letter.",
    "next_item": "Give the next item.",
}
RECORD_TASKS = {"RateBook": "Reply as JSON.", "GetWeather": "Reply as JSON.", "orders": "Reply as JSON."}
SYSTEM_PROMPTS = FOR_CHOOSING | WORD_TASKS | RECORD_TASKS
_TEST_ROWS = {True: 32, False: 64}


class Split(NamedTuple):
    train: list[Pair]
    test: list[Pair]
    tokens: int
    """Enough for the longest answer."""


def split(task: str, rows: int, seed: int) -> Split:
    """The test rows are the same for every seed and every number of rows."""
    are_records = task in RECORD_TASKS
    pairs = list(dict(_pairs(task)).items())
    shuffled = [pairs[number] for number in np.random.default_rng(0).permutation(len(pairs))]
    test = shuffled[: _TEST_ROWS[are_records]]
    pool = shuffled[_TEST_ROWS[are_records] :]
    train = [pool[number] for number in np.random.default_rng([seed, 1]).permutation(len(pool))[:rows]]
    return Split(train, test, 64 if are_records else 10)


def is_right(task: str, answer: str, reference: str) -> bool:
    """A word must be the same to the letter, and a record in every field."""
    if task not in RECORD_TASKS:
        return answer == reference
    try:
        return json.loads(answer) == json.loads(reference)
    except ValueError:
        return False


def _pairs(task: str) -> list[Pair]:
    if task == "orders":
        lines = (files.DATA / "examples" / "orders.jsonl").read_text(encoding="utf-8").splitlines()
        return [(row["messages"][0]["content"], row["messages"][1]["content"]) for row in map(json.loads, lines)]
    if task in RECORD_TASKS:
        path = SOURCES / "nlu-benchmark" / "2017-06-custom-intent-engines" / task / f"train_{task}_full.json"
        return [_with_record(request["data"]) for request in json.loads(path.read_text(encoding="utf-8"))[task]]
    path = SOURCES / "function_vectors" / "dataset_files" / "abstractive" / f"{task}.json"
    return [(row["input"], row["output"]) for row in json.loads(path.read_text(encoding="utf-8"))]


def _with_record(parts: list[dict[str, str]]) -> Pair:
    record = {part["entity"]: part["text"].strip() for part in parts if "entity" in part}
    return "".join(part["text"] for part in parts).strip(), json.dumps(record, ensure_ascii=False)
