"""Learns the subspaces and runs the cells that arms ask for. Experiments share both."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.records import Decoding, Example, Inputs
from bbt_ipt.msf.learning import learn_subspace
from bbt_ipt.msf.styles import STYLES
from bbt_ipt.store.subspaces import load_subspace, shipped_styles
from experiments.paper.styles.definitions import ADAM, CENTRE, CODE, LORA, SEARCH, SETS, Arm, Space
from experiments.writing import running
from experiments.writing.running import RIVALS_DTYPE

_ADAMS_RATE, _LORAS_STEPS = 0.1, 30


@dataclass
class Study:
    model: str
    work: Path
    cells: Path
    most_cases: int | None = None

    def subspace(self, space: Space) -> str:
        if space == Space():
            return shipped_styles(self.model).name
        styles = [style for style in STYLES if style.slot in space.slots][:: space.every]
        settings, folder = MsfSettings.given(dim=space.dim), self.work / space.name
        return str(learn_subspace([], settings, Compute(self.model), out=folder, resume=True, styles=styles))

    def row(self, arm: Arm, method: str) -> dict[str, Any]:
        cases = SETS[arm.cases][: self.most_cases]
        scores = {case: [self._score(arm, method, case, seed) for seed in arm.seeds] for case in cases}
        return {
            "arm": arm.name,
            "method": method,
            "scores": {case: fmean(own) for case, own in scores.items()},
            "spreads": {case: stdev(own) for case, own in scores.items() if len(own) > 1},
        }

    def _score(self, arm: Arm, method: str, case: str, seed: int) -> float:
        """What a method has no use for is left out of its key, so that one run serves every arm."""
        key: dict[str, Any] = {"case": case, "method": method}
        if method not in (CENTRE, LORA):
            key["space"] = arm.space.name
        if method not in (CENTRE, CODE):
            key |= {"examples": arm.examples, "seed": seed} | ({} if method == LORA else {"budget": arm.budget})
        return running.kept(self.cells, key, partial(self._run, arm, method, case, seed))["score"]

    def _run(self, arm: Arm, method: str, case: str, seed: int) -> running.Figures:
        kind = "task" if arm.cases == "real tasks" else "style"
        if method == CODE:
            return self._with_its_code(arm.space, case)
        options = {"model": self.model, "seed": seed} | ({"examples": arm.examples} if kind == "style" else {})
        return running.measure(kind, case, options | self._options(arm, method))

    def _options(self, arm: Arm, method: str) -> dict[str, Any]:
        """The paper's IST has no measured directions. Gradients are taken in the precision that searches steer by."""
        if method in (CENTRE, LORA):
            return (
                {"method": "zero-shot"}
                if method == CENTRE
                else {"method": LORA, "steps": _LORAS_STEPS, "dtype": RIVALS_DTYPE}
            )
        step = arm.space.random_step
        options = {"subspace": "random" if step else self.subspace(arm.space), "measure": False, "budget": arm.budget}
        if method == ADAM:
            rate = _ADAMS_RATE * (step or 1)
            return options | {"optimizer": ADAM, "start": "centre", "learning_rate": rate, "dtype": RIVALS_DTYPE}
        return (
            options
            | ({"step_size": step} if step else {})
            | ({} if method == SEARCH else {"optimizer": method, "start": "centre"})
        )

    def _with_its_code(self, space: Space, case: str) -> running.Figures:
        """The sum of its styles' codes, which no search has touched."""
        subspace = load_subspace(self.subspace(space))
        z = np.sum([task.code for task in subspace.tasks if task.name in case.split(" + ")], 0)
        backend, prompts = Compute(self.model).forward_only(), tuple(map(Example, running.new_prompts()))
        inputs = Inputs("generation", "{text}", 256, prompts, backend.info.chat_frame, multiline=True)
        (answers,) = backend.generate(subspace.decode(z[None]), inputs, Decoding(running.ANSWER_TOKENS))
        return running.judged(case, [answer.text for answer in answers], self.model)
