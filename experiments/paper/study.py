"""Turns arms into sweeps. Prompts, subspaces and finished cells are shared by every experiment of a size."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.msf.learning import learn_subspace
from bbt_ipt.runner.evaluate import run_on_test_rows
from bbt_ipt.runner.sweep import Sweep
from bbt_ipt.store.runs import read_run
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.subspaces.prompt import PromptSubspace
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.suites import SuiteEntry, find_tasks, pick, read_split
from bbt_ipt.tasks.task import Task
from bbt_ipt.tuning.methods.adam import RATES
from bbt_ipt.tuning.predictors import ModelPredictor
from experiments.paper.definitions import IST, RECONSTRUCTED, WARM, Arm, Space
from experiments.paper.sizes import Size


@dataclass(frozen=True)
class _Trimmed(SuiteEntry):
    test_rows: int | None = None
    rows: str = "drawn"
    shots: int = 1

    def load(self, seed: int = 0) -> Task:
        task = super().load(seed)
        if self.rows != "drawn":
            train, dev, _ = draw_shots(task, self.shots, seed=0, for_msf=self.rows == "msf")
            task = replace(task, pool=train, dev=dev)
        return replace(task, test=tuple(sorted(task.test, key=files.digest)[: self.test_rows]))


def _spaced(names: list[str], count: int | None) -> list[str]:
    """Evenly through the list, because a split keeps related tasks together."""
    return names if count is None or count >= len(names) else [names[n * len(names) // count] for n in range(count)]


@dataclass
class Study:
    size: Size
    suite: Path
    splits: Path
    work: Path
    compute: Compute

    def run(self, arm: Arm) -> list[Path]:
        """Runs what is missing of an arm, and gives its run folders."""
        size = self.size
        self.compute.placement = replace(self.compute.placement, model=arm.space.model)
        shared = {"readout": False} if size.adapts else {"prompt_length": size.prompt_length, "calibrate": False}
        variants = self._variants(arm)
        sweep = Sweep(
            self._entries(arm),
            variants=variants,
            seeds=arm.seeds,
            shared={"shots": arm.shots, "max_tokens": size.max_tokens, **shared},
            out=self._runs(arm),
        )
        result = sweep.run(self.compute)
        if result.failed:
            raise BbtIptError(
                f"{len(result.failed)} cells failed, first {result.failed[0].folder}: {result.failed[0].error}"
            )
        return [cell.folder for cell in result.cells]

    def subspace(self, space: Space) -> Path:
        size = self.size
        tasks = [entry.load() for entry in pick(find_tasks(self.suite), self.seen(space))]
        papers = {
            "prompt_length": size.prompt_length,
            "prompt_steps": size.prompt_steps,
            **({"recipe": "plain"} if self.size.tune == "prompt" else {}),
            "alpha": 1.0,
        }
        settings = MsfSettings.given(
            shots=space.shots,
            max_tokens=size.max_tokens,
            dim=space.dim,
            steps=size.msf_steps_per_task * len(tasks),
            **{"tune": "adapter"} if size.adapts else papers,
        )
        folder = self.work / "subspaces" / Path(space.model).name / self._tag(space)
        return learn_subspace(
            tasks, settings, self.compute, out=folder, resume=True, prompt_folder=self.work / "prompts"
        )

    def seen(self, space: Space) -> list[str]:
        return _spaced(read_split(self.splits / f"{space.split}.json")["train"], space.tasks)

    def _tag(self, space: Space) -> str:
        source = "random" if space.random else f"{space.split}{len(self.seen(space))}-k{space.shots}"
        return f"{source}-d{space.dim}"

    def _runs(self, arm: Arm) -> Path:
        return self.work / "runs" / Path(arm.space.model).name / f"k{arm.shots}-{arm.rows}"

    def _entries(self, arm: Arm) -> list[SuiteEntry]:
        names = self.seen(arm.space) if arm.side == "train" else read_split(self.splits / f"{arm.split}.json")["test"]
        count = (arm.side == "train" and self.size.seen_tuned_tasks) or self.size.tuned_tasks
        entries = pick(find_tasks(self.suite), _spaced(names, count))
        cuts: dict[str, Any] = {"test_rows": self.size.test_rows, "rows": arm.rows, "shots": arm.shots}
        return [_Trimmed(**vars(entry), **cuts) for entry in entries]

    def _variants(self, arm: Arm) -> dict[str, dict[str, Any]]:
        """Baselines name no subspace, so one run of each serves every arm."""
        space = arm.space
        tag = self._tag(arm.space)
        where: dict[str, Any] = (
            {"subspace": "random", "dim": space.dim} if space.random else {"subspace": str(self.subspace(space))}
        )
        gradient = {"subspace": "random", "steps": self.size.gradient_steps}
        variants: dict[str, dict[str, Any]] = {"zero-shot": {"subspace": "random"}}
        where["tune"] = self.size.tune
        if self.size.adapts:  # its searches are calibrated
            variants["zero-shot"]["method"] = "calibrated"
        for method in arm.methods:
            if method in IST:
                variants[f"{method}@{tag}"] = {"method": method, **self._effort(method), **where}
            elif method == WARM:
                variants[f"{method}@{tag}"] = {"method": "prompt-tuning", "init": f"adam@{tag}", **gradient}
            elif method == "fine-tuning":
                variants[method] = gradient | {"steps": self.size.fine_tuning_steps}
            elif method != RECONSTRUCTED:
                variants[method] = gradient
        return variants

    def _effort(self, method: str) -> dict[str, float]:
        if method == "adam" and self.size.adam_budget:
            return {"budget": self.size.adam_budget, "learning_rate": RATES[0]}
        return {"budget": self.size.budget}

    def reconstructed(self, arm: Arm) -> dict[str, float]:
        """Test scores. An unseen task's prompt is first tuned, then encoded and decoded."""
        if self.size.adapts:  # every run on a seen task has scored MSF's code for it
            runs = (read_run(folder).record for folder in self.run(replace(arm, methods=("adam",))))
            return {run.task: run.reconstructed_score for run in runs if run.reconstructed_score is not None}
        subspace = load_subspace(self.subspace(arm.space))
        scores = {}
        assert isinstance(subspace, PromptSubspace)
        for entry in self._entries(arm):
            task = entry.load()
            # Seed 0 starts from the prompt that MSF's own first stage starts from.
            own = read_run(self._runs(arm) / entry.name / "prompt-tuning" / "seed-0")
            seen = subspace.seen(task.name, own.record.framing)
            code = torch.tensor(seen.code if seen else subspace.encode(own.solution.adaptation.values[0]))
            predictor = ModelPredictor(self.compute.forward_only(), subspace.decode(code[None]))
            scores[task.name] = run_on_test_rows({"": predictor}, task, own.record.framing)[""].score
        return scores
