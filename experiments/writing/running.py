"""Runs one method on one case, and keeps the figures in a small file."""

import json
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import gettempdir
from typing import Any

import torch
from filelock import FileLock

import bbt_ipt
from bbt_ipt.api.planning import plan_call
from bbt_ipt.core import files
from bbt_ipt.measures.content import credit, sentences
from bbt_ipt.models.products import has_bfloat16
from experiments.benchmarks.workload import processor
from experiments.gym import GYM
from experiments.writing.cases import Part, parts_of, reference

Figures = dict[str, Any]
ANSWER_TOKENS = 64
RIVALS_DTYPE = "bfloat16" if has_bfloat16() else "float32"
"""The precision that our searches steer by on this processor."""
_TEST_ROWS, _STYLE_ROWS, _SHORT_TOKENS = 32, 16, 48


@cache
def _questions() -> list[str]:
    lines = (files.DATA / "examples" / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["prompt"] for line in lines]


def _new_prompts() -> list[str]:
    return _questions()[:_TEST_ROWS]


@cache
def _untuned(model: str) -> dict[str, str]:
    if not (kept := Path(gettempdir()) / f"bbt-ipt-untuned-{files.digest([model, _questions()])}.json").is_file():
        options: dict[str, Any] = {"reward": "json", "max_new_tokens": _SHORT_TOKENS, "test_rows": 1, "shots": 1}
        untuned = bbt_ipt.baseline("questions", method="zero-shot", model=model, **options)
        files.write_json(kept, dict(zip(_questions(), untuned.predict(_questions()), strict=True)))
    return json.loads(kept.read_text(encoding="utf-8"))


def _as_reward(part: Part) -> Callable[..., list[float]]:
    return lambda completions: [float(bool(part.check(answer))) for answer in completions]


def _tuned(data: object, options: dict[str, Any], holds_out: bool) -> tuple[bbt_ipt.Tuned, Figures]:
    method = options.pop("optimizer", None) or options.get("method", "surrogate")
    planned, began = plan_call(data, None, None, options | {"method": method}, holds_out=holds_out), time.process_time()
    tuned = planned.run()
    cost = {name: tuned.record["cost"][name] for name in ("answers", "backward_examples", "peak_memory_mb")}
    return tuned, cost | {"seconds": time.process_time() - began}  # another job does not stretch the processor's time


def _judged(case: str, answers: Sequence[str], model: str) -> Figures:
    """Of answers to the new prompts. A pass meets every check, and is still an answer."""
    pairs = zip(answers, _new_prompts(), strict=True)
    credits = [credit(answer, asked, _untuned(model)[asked]) for answer, asked in pairs]
    meets = [all(part.check(answer) for part in parts_of(case)) for answer in answers]
    print(*map(repr, answers[:3]), sep="\n")
    passes = [kept > 0 and is_met for kept, is_met in zip(credits, meets, strict=True)]
    return {"score": 100 * fmean(passes), "content": fmean(credits)}


def _examples(case: str, model: str) -> list[dict[str, str]]:
    firsts = {asked: sentences(_untuned(model)[asked].partition("\n")[0])[0] for asked in _questions()[_TEST_ROWS:]}
    styled = {asked: reference(case, first, asked) for asked, first in firsts.items() if first.endswith(".")}
    return [{"prompt": asked, "completion": text} for asked, text in styled.items() if text]


def _on_questions(kind: str, case: str, options: dict[str, Any]) -> Figures:
    parts, model = parts_of(case), options["model"]
    options |= {name: " ".join(part.wish for part in parts) for name in ("wish", "system") if options.get(name)}
    if kind == "style":
        data, options["shots"] = _examples(case, model)[:_STYLE_ROWS], _STYLE_ROWS // 4
    elif options.pop("references", False):
        data = _examples(case, model)
    else:
        data = [{"prompt": asked} for asked in _questions()[_TEST_ROWS:]]
        options["reward"] = list(map(_as_reward, parts))
    tuned, cost = _tuned(data, options | {"max_new_tokens": ANSWER_TOKENS}, holds_out=False)
    return cost | _judged(case, list(map(str, tuned.predict(_new_prompts()))), model)


def _on_task(case: str, options: dict[str, Any]) -> Figures:
    data = GYM / "tasks" / case if (GYM / "tasks" / case).is_dir() else case
    tuned, cost = _tuned(data, options | {"test_rows": 2 * _TEST_ROWS, "max_new_tokens": _SHORT_TOKENS}, holds_out=True)
    print(*tuned.summary(), sep="\n")
    rungs = {rung: tuned.record["ladder"][rung] for rung in ("untuned", "start")}
    return cost | rungs | {"score": tuned.record["test_score"]}


def measure(kind: str, case: str, options: dict[str, Any]) -> Figures:
    """`options` are those of `tune`. True for "wish" or "system" stands for the case's wish."""
    return _on_task(case, dict(options)) if kind == "task" else _on_questions(kind, case, dict(options))


def kept_runs(results: Path) -> list[Figures]:
    return list(map(json.loads, results.read_text().splitlines())) if results.is_file() else []


def in_own_process(run: Callable[[], Figures]) -> Figures:
    """What an earlier run left in memory would count towards this one's peak. The imports are paid for once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "peft", "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(run).result()


def kept(results: Path, key: dict[str, Any], run: Callable[[], Figures]) -> Figures:
    """The figures under this key, which are measured only if the file lacks them."""
    if found := next((own for own in kept_runs(results) if key.items() <= own.items()), None):
        return found
    figures = key | {name: round(value, 2) for name, value in run().items()}
    figures |= {"threads": torch.get_num_threads(), "processor": processor()}
    print(time.strftime("%X"), figures, flush=True)
    results.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(results.with_suffix(".lock")):  # one process for each core may be at work
        files.write_text(results, "".join(json.dumps(own) + "\n" for own in [*kept_runs(results), figures]))
    return figures
