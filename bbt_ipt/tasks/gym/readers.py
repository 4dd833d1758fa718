"""Each source's own layout, turned into rows. The catalogue names a reader and its arguments for every task."""

import csv
import io
import json
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

Read = Callable[[Sequence[str]], list[str]]
Rows = list[dict[str, Any]]
_FEW_SHOT_DRAWS = (100, 13, 21, 42, 87)


class Parts(NamedTuple):
    pool: Rows
    """Empty if the source has no training rows of its own."""
    rest: Rows
    """The test rows come from these, and the pool may take what is left."""


def _row(text: str, answer: str, options: Iterable[str] = ()) -> dict[str, Any]:
    stripped = [option.strip() for option in options]
    return {"input": text.strip(), "output": answer.strip()} | ({"options": stripped} if stripped else {})


def _objects(texts: Iterable[str]) -> Rows:
    return [json.loads(line) for text in texts for line in text.split("\n") if line.strip()]


def _json(read: Read, path: str) -> Any:
    return json.loads(read([path])[0])


def metaicl(
    read: Read, name: str, choice: bool = False, draws_only: bool = False, renamed: Mapping[str, str] | None = None
) -> Parts:
    """Its few-shot draws together make the pool. `renamed` mends labels that the source has wrong.

    With `draws_only` the test rows come from those too, and the source's very large test file is not read.
    """

    def rows(draws: Iterable[tuple[int, int, str]]) -> Rows:
        found = _objects(read([f"data/{name}/{name}_{shots}_{seed}_{part}.jsonl" for shots, seed, part in draws]))
        return [
            _row(own["input"], (renamed or {}).get(own["output"], own["output"]), own["options"] if choice else ())
            for own in found
            if isinstance(own["output"], str)
        ]

    return Parts(
        rows(product((16, 8), _FEW_SHOT_DRAWS, ("train", "dev"))), [] if draws_only else rows([(16, 100, "test")])
    )


def rl_prompt(read: Read, name: str, labels: Sequence[str]) -> Parts:
    def rows(draws: Iterable[tuple[int, str]]) -> Rows:
        folder = f"examples/few-shot-classification/data/16-shot/{name}"
        texts = read([f"{folder}/16-{seed}/{part}.tsv" for seed, part in draws])
        cells = (line.rpartition("\t") for text in texts for line in text.split("\n")[1:])
        return [_row(text, labels[int(number)]) for text, tab, number in cells if tab]

    return Parts(rows(product(_FEW_SHOT_DRAWS, ("train", "dev"))), rows([(42, "test")]))


def o_lora(
    read: Read, path: str, renamed: Mapping[str, str], after: str = "", replaced: Mapping[str, str] | None = None
) -> Parts:
    def cleaned(text: str) -> str:
        text = text.split(after, 1)[-1] if after else text
        for old, new in (replaced or {}).items():
            text = text.replace(old, new)
        return text

    found = _json(read, f"CL_Benchmark/{path}.json")
    return Parts([], [_row(cleaned(own["sentence"]), renamed.get(own["label"], own["label"])) for own in found])


def natural_instructions(read: Read, name: str) -> Parts:
    texts = read([f"CL_Benchmark/SuperNI/{name}/{part}.json" for part in ("train", "test")])
    found = [(own["input"], own["output"]) for text in texts for own in json.loads(text)["Instances"]]
    return Parts([], [_row(text, answer if isinstance(answer, str) else answer[0]) for text, answer in found])


def clinc(read: Read, domain: str) -> Parts:
    """Every third intent of one domain."""
    intents, data = sorted(_json(read, "data/domains.json")[domain])[::3], _json(read, "data/data_full.json")
    sides = (data["train"], data["val"] + data["test"])
    return Parts(*([_row(text, own.replace("_", " ")) for text, own in side if own in intents] for side in sides))


def blimp(read: Read, name: str) -> Parts:
    """Which of two sentences is grammatical?"""
    coin, rows = random.Random(0), []
    for pair in _objects(read([f"data/{name}.jsonl"])):
        place = 1 if coin.random() < 0.5 else 2
        sentences = {place: pair["sentence_good"], 3 - place: pair["sentence_bad"]}
        rows.append(_row(f"sentence 1: {sentences[1]} [SEP] sentence 2: {sentences[2]}", f"sentence {place}"))
    return Parts([], rows)


def induction(read: Read, name: str) -> Parts:
    found = _json(read, f"experiments/data/instruction_induction/raw/induce/{name}.json")["examples"]
    return Parts([], [_row(own["input"], own["output"]) for own in found.values()])


def e2e(read: Read) -> Parts:
    table = csv.DictReader(io.StringIO(read(["cleaned-data/devel-fixed.no-ol.csv"])[0]))
    return Parts([], [_row(own["mr"], own["ref"]) for own in table])


def wiki_split(read: Read) -> Parts:
    cells = (line.partition("\t") for line in read(["validation.tsv"])[0].split("\n"))
    return Parts([], [_row(whole, split.replace(" <::::> ", " ")) for whole, tab, split in cells if tab])


def clinc_tables(read: Read, domains: Sequence[str]) -> dict[str, str]:
    """A user-sized job, as CSV files by name."""
    by_domain, data = _json(read, "data/domains.json"), _json(read, "data/data_full.json")
    wanted, tables = {"oos", *(intent for domain in domains for intent in by_domain[domain])}, {}
    for name, part in {"train": "train", "test": "test", "out-of-scope": "oos_test"}.items():
        text = io.StringIO()
        rows = [("text", "label"), *(row for row in data[part] if row[1] in wanted)]
        csv.writer(text, lineterminator="\n").writerows(rows)
        tables[f"{name}.csv"] = text.getvalue()
    return tables


READERS: dict[str, Callable[..., Parts]] = {
    own.__name__: own
    for own in (metaicl, rl_prompt, o_lora, natural_instructions, clinc, blimp, induction, e2e, wiki_split)
}
