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
            _row(
                record["input"],
                (renamed or {}).get(record["output"], record["output"]),
                record["options"] if choice else (),
            )
            for record in found
            if isinstance(record["output"], str)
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
    return Parts(
        [], [_row(cleaned(record["sentence"]), renamed.get(record["label"], record["label"])) for record in found]
    )


def natural_instructions(read: Read, name: str) -> Parts:
    texts = read([f"CL_Benchmark/SuperNI/{name}/{part}.json" for part in ("train", "test")])
    found = [(instance["input"], instance["output"]) for text in texts for instance in json.loads(text)["Instances"]]
    return Parts([], [_row(text, answer if isinstance(answer, str) else answer[0]) for text, answer in found])


def clinc(read: Read, domain: str) -> Parts:
    """Every third intent of one domain."""
    intents = sorted(_json(read, "data/domains.json")[domain])[::3]
    data = _json(read, "data/data_full.json")
    sides = (data["train"], data["val"] + data["test"])
    return Parts(
        *([_row(text, intent.replace("_", " ")) for text, intent in side if intent in intents] for side in sides)
    )


def blimp(read: Read, name: str) -> Parts:
    """Which of two sentences is grammatical?"""
    coin = random.Random(0)
    rows = []
    for pair in _objects(read([f"data/{name}.jsonl"])):
        place = 1 if coin.random() < 0.5 else 2
        sentences = {place: pair["sentence_good"], 3 - place: pair["sentence_bad"]}
        rows.append(_row(f"sentence 1: {sentences[1]} [SEP] sentence 2: {sentences[2]}", f"sentence {place}"))
    return Parts([], rows)


def induction(read: Read, name: str) -> Parts:
    found = _json(read, f"experiments/data/instruction_induction/raw/induce/{name}.json")["examples"]
    return Parts([], [_row(record["input"], record["output"]) for record in found.values()])


def e2e(read: Read) -> Parts:
    table = csv.DictReader(io.StringIO(read(["cleaned-data/devel-fixed.no-ol.csv"])[0]))
    return Parts([], [_row(record["mr"], record["ref"]) for record in table])


def wiki_split(read: Read) -> Parts:
    cells = (line.partition("\t") for line in read(["validation.tsv"])[0].split("\n"))
    return Parts([], [_row(whole, split.replace(" <::::> ", " ")) for whole, tab, split in cells if tab])


def clinc_tables(read: Read, domains: Sequence[str]) -> dict[str, str]:
    """A user-sized job, as CSV files by name."""
    by_domain = _json(read, "data/domains.json")
    data = _json(read, "data/data_full.json")
    wanted = {"oos", *(intent for domain in domains for intent in by_domain[domain])}
    tables = {}
    for name, part in {"train": "train", "test": "test", "out-of-scope": "oos_test"}.items():
        text = io.StringIO()
        rows = [("text", "label"), *(row for row in data[part] if row[1] in wanted)]
        csv.writer(text, lineterminator="\n").writerows(rows)
        tables[f"{name}.csv"] = text.getvalue()
    return tables


READERS: dict[str, Callable[..., Parts]] = {
    reader.__name__: reader
    for reader in (metaicl, rl_prompt, o_lora, natural_instructions, clinc, blimp, induction, e2e, wiki_split)
}
