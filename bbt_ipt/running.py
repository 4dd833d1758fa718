"""Runs a job: draws the shots, calls its method, and only then looks at the test rows."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from bbt_ipt import baselines, files, folders, metrics, runs
from bbt_ipt.backends.journal import Journal
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.compute import Compute
from bbt_ipt.evaluation import Evaluator, Meter
from bbt_ipt.ist import tune_in_subspace
from bbt_ipt.jobs import Job
from bbt_ipt.memory import PeakMemory
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.outcome import Outcome, Setup
from bbt_ipt.predictors import Predictor, PromptPredictor, predict_both_ways
from bbt_ipt.progress import log
from bbt_ipt.prompts import initial_prompt
from bbt_ipt.protocols import Backend
from bbt_ipt.records import ModelInfo
from bbt_ipt.runs import Run
from bbt_ipt.selection import chosen
from bbt_ipt.settings import DEFAULT_PROMPT_LENGTH, GRADIENT_METHODS, RANDOM_DIM
from bbt_ipt.subspace import random_subspace
from bbt_ipt.tasks.shots import draw_shots, row_id
from bbt_ipt.tasks.task import Framing, Part
from bbt_ipt.versions import versions

_ADDED_COSTS = (
    "evaluations",
    "dev_evaluations",
    "forward_examples",
    "backward_examples",
    "search_seconds",
    "seconds",
)


def default_folder(job: Job, compute: Compute, resume: bool) -> Path:
    name = f"{job.task.name}-{job.settings.method.replace(':', '-')}-seed{job.settings.seed}"
    return folders.default_folder(Path("runs") / name, job.config(compute), resume)


def run_in_folder(job: Job, compute: Compute, folder: Path, resume: bool) -> Run:
    config = job.config(compute)
    folders.check_usable(folder, config, resume)
    if (folder / runs.RECORD).is_file() and not (folder / folders.WORK).exists():
        return runs.read_run(folder)
    with folders.working_in(folder, config, resume) as work:
        if not (folder / runs.RECORD).is_file():
            execute(job, compute, work).write(folder)
    return runs.read_run(folder)


def execute(job: Job, compute: Compute, work: Path | None = None) -> Run:
    # numpy's own thread pool would fight torch's for the cores, over matrices too small to need it.
    with PeakMemory() as memory, threadpool_limits({"libscipy_openblas": 1}):
        run = _Execution(job, compute, work).run()
    run.record["cost"]["peak_memory_mb"] = memory.megabytes()
    if job.init:
        for name in _ADDED_COSTS:
            run.record["cost"][name] += job.init.record["cost"][name]
    return run


class _Execution:
    def __init__(self, job: Job, compute: Compute, work: Path | None) -> None:
        self._job, self._compute, self._work = job, compute, work
        self._settings, self._task = job.settings, job.task
        self._train, self._dev = self._shots = draw_shots(job.task, job.settings.shots, job.settings.seed)
        if not self._dev and job.settings.method not in ("zero-shot", "calibrated"):
            log.info(
                "%s has too few rows for a dev set, so the result is chosen on its training rows.",
                job.task.name,
            )
        self._evaluator: Evaluator | None = None

    def run(self) -> Run:
        outcome = self._probe() if self._settings.method == "embedding-probe" else self._tune()
        cost = self._meter.cost
        cost.search_seconds = round(self._meter.seconds, 2)
        weights = outcome.weights if self._job.keep_weights or self._settings.method != "fine-tuning" else {}
        arrays = {"prompt": outcome.prompt.detach().cpu().numpy()}
        arrays |= {runs.WEIGHT_PREFIX + name: array for name, array in weights.items()}
        scores, predictions = self._test(outcome)
        cost.seconds = round(self._meter.seconds, 2)
        if self._evaluator:
            for name, total in self._evaluator.backend.traffic().items():
                setattr(cost, name, total - self._traffic_before[name])
        record = self._record(outcome, scores) | {"checksum": files.digest_arrays(arrays)}
        return Run(record | self._against_msf() | outcome.extras, arrays, predictions)

    def _frame(self, info: ModelInfo, framing: Framing) -> tuple[Part, Part]:
        self._info, self._framing = info, framing
        return Part(framing, self._train), Part(framing, self._shots.to_choose_on(framing.kind == "classification"))

    def _probe(self) -> Outcome:
        encoder = SentenceEncoder(self._settings.probe_model, self._compute.device)
        self._meter = Meter()
        train, dev = self._frame(encoder.info, Framing.of(self._task, "{text}", self._settings.max_tokens))
        return baselines.embedding_probe(encoder, train, dev, self._task.metric, self._meter)

    def _tune(self) -> Outcome:
        settings, compute, name = self._settings, self._compute, self._compute.name(self._job.default_model)
        needs_gradients = settings.method in GRADIENT_METHODS
        backend: Backend = LocalBackend(compute.local(name)) if needs_gradients else compute.forward_only(name)
        self._job = job = self._job.fitted_to(backend.info)
        self._meter, self._traffic_before = Meter(), backend.traffic()
        if self._work and not needs_gradients:
            backend = Journal(backend, self._work, self._meter)
        train, dev = self._frame(backend.info, job.framing(backend.info))
        calibrate = bool(settings.calibrate) and self._task.kind == "classification"
        self._evaluator = Evaluator(
            backend, train, dev, self._task.metric, settings.loss, calibrate, self._meter, job.score_function,
            centring=float(calibrate),
        )  # fmt: skip
        setup = Setup(settings, self._evaluator, compute, name, self._work)
        length = settings.prompt_length or (job.subspace.prompt_length if job.subspace else DEFAULT_PROMPT_LENGTH)
        if job.searches:
            subspace = job.subspace or random_subspace(backend.info, settings.dim or RANDOM_DIM, length, settings.seed)
            return tune_in_subspace(setup, subspace.to(backend.device), job.optimizer)
        if settings.method == "prompt-tuning":
            start = torch.tensor(job.init.prompt) if job.init else initial_prompt(setup.model, length, settings.seed)
            return baselines.prompt_tuning(setup, start)
        return baselines.fine_tuning(setup) if settings.method == "fine-tuning" else baselines.zero_shot(setup)

    def _score(self, predictions: list[str]) -> float:
        return metrics.measure(self._task.metric, predictions, [row.outputs for row in self._task.test])

    def _predict(self, predictor: Predictor, what: str) -> tuple[list[str], list[str]]:
        return predict_both_ways(predictor, self._framing, self._task.test, f"Testing {what}")

    def _test(self, outcome: Outcome) -> tuple[dict[str, Any], list[str]]:
        task = self._task
        final, plain = self._predict(outcome.result, "the result")
        start = (final, plain) if outcome.start is outcome.result else self._predict(outcome.start, "the start")
        majority = Counter(row.outputs[0] for row in task.test).most_common(1)[0][0]
        scores = {
            "start_score": self._score(start[0]),
            "test_score": self._score(final),
            "uncalibrated": {"start_score": self._score(start[1]), "test_score": self._score(plain)},
            "majority_score": self._score([majority] * len(final)) if task.labels else None,
            "notes": self._notes(outcome, self._score(start[0]), final),
            "test_resamples": metrics.resampled(task.metric, final, [row.outputs for row in task.test]),
        }
        return scores, final

    def _notes(self, outcome: Outcome, start_score: float, predictions: list[str]) -> list[str]:
        notes = []
        if self._job.searches or self._settings.method in GRADIENT_METHODS:
            if chosen(outcome.history) == 0:
                notes.append("Tuning did not help: no point beat the start on dev, so the start is kept.")
            elif self._score(predictions) <= start_score:
                notes.append("Tuning did not help on the test rows, though it did on dev.")
        if len(set(predictions)) == 1 and len({row.outputs[0] for row in self._task.test}) > 1:
            notes.append(f"Every test prediction is the same label, {predictions[0]!r}.")
        return notes

    def _against_msf(self) -> dict[str, Any]:
        """For a seen task, the reference for the optimization gap. It is not part of the run's cost."""
        subspace = self._job.subspace
        if not (subspace and self._evaluator and self._job.searches):
            return {}
        seen = subspace.seen(self._task)
        if seen is None:
            return {"seen": False}
        evaluator = replace(self._evaluator, meter=Meter())
        prompt = subspace.decode(torch.tensor([seen["code"]]))[0]
        calibration = evaluator.evaluate_and_check(prompt).calibration if evaluator.calibrate else None
        predictions, _ = self._predict(PromptPredictor(evaluator.backend, prompt, calibration), "MSF's prompt")
        shared = sum(row_id(row) in seen["row_hashes"].split() for row in self._train)
        return {"seen": True, "reconstructed_score": self._score(predictions), "shots_seen_by_msf": shared}

    def _record(self, outcome: Outcome, scores: dict[str, Any]) -> dict[str, Any]:
        job, task, history = self._job, self._task, outcome.history
        best = history[chosen(history)]
        losses = [check.train_loss for check in history if check.train_loss is not None]
        subspace = None
        if job.searches:
            name, checksum = (job.subspace.name, job.subspace.checksum) if job.subspace else ("random", "random")
            subspace = {"name": name, "checksum": checksum, "dim": len(best.z or ())}
        compute = self._compute
        return {
            "format": runs.FORMAT,
            "task": task.name,
            "method": self._settings.method,
            "label": job.label,
            "seed": self._settings.seed,
            "metric": task.metric,
            **scores,
            "train_loss": min(*losses, self._evaluator.lowest_train_loss if self._evaluator else losses[0]),
            "start_dev_score": history[0].dev_score,
            "dev_score": best.dev_score,
            "z": best.z or [],
            "calibration": best.calibration,
            "learning_rate": best.rate,
            "cost": asdict(self._meter.cost),
            "category": task.category,
            "rows": {
                "pool": len(task.pool) + len(task.dev),
                "train": len(self._train),
                "dev": len(self._dev),
                "test": len(task.test),
                "shots_digest": files.digest([self._train, self._dev or self._train]),
                "test_digest": files.digest(task.test),
                "source": task.source,
            },
            "framing": asdict(self._framing),
            "prompt_length": len(outcome.prompt),
            "model": asdict(self._info),
            "subspace": subspace,
            "init": job.init and job.init.record["method"],
            "config": asdict(self._settings),
            "ran_on": "server" if compute.on_server else "cluster" if compute.on_cluster else compute.device,
            "versions": versions(),
            "history": [asdict(check) for check in history],
        }
