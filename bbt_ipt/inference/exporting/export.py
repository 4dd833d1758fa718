"""A run on its way out: what it tuned, and whether what was written does the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.gguf_tags import PROBES
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core import files, templates
from bbt_ipt.core.adaptation import Adapters, Factors, Prompts
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Example, Inputs, ModelInfo
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.wrappers import in_its_wrapper, renamed
from bbt_ipt.store import folders
from bbt_ipt.store.run_record import RunRecord
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.methods import find_method
from bbt_ipt.tuning.methods.lora import factors_of
from bbt_ipt.tuning.methods.own_weights import OwnWeights

_PROBE = Inputs("choice", templates.TEXT, 64, tuple(Example(text, ("Yes", "It is red.")) for text in PROBES))
_SHARE_OF_THE_EFFECT = 0.1
_ROUNDING = {"float32": 0.01}
_ROUNDING_IN_LESS = 0.5


@dataclass(frozen=True)
class Export:
    run: Run
    compute: Compute
    test_rows: Sequence[Row] = ()

    @cached_property
    def model(self) -> FrozenModel:
        return ModelSource(self.compute, self.run.record.model).model

    @property
    def info(self) -> ModelInfo:
        return self.model.info

    @cached_property
    def as_users_load_it(self) -> FrozenModel:
        """The class that the checkpoint names."""
        return in_its_wrapper(self.model)

    @cached_property
    def factors(self) -> Factors:
        """By their names in `as_users_load_it`. Empty unless the run tuned a LoRA."""
        tuned = self.run.solution.adaptation
        factors = tuned.to("cpu").factors() if isinstance(tuned, Adapters) else factors_of(self.run.solution.weights)
        return factors and renamed(factors, self.model.model, self.as_users_load_it.model)

    @property
    def is_activated(self) -> bool:
        """Whether its LoRA acts only from the text's last token on."""
        tuned = self.run.solution.adaptation
        return isinstance(tuned, Adapters) and not tuned.everywhere and self.run.record.model.family == "causal"

    @cached_property
    def with_own_weights(self) -> FrozenModel:
        """The run's private copy of the model, if it has one."""
        method = find_method(self.run.record.method).method()
        weights = self.run.solution.weights
        return method.restored(self.model, weights) if weights and isinstance(method, OwnWeights) else self.model

    def check_only_weights(self, form: str) -> None:
        """For a format that holds changed weights and nothing else."""
        solution = self.run.solution
        lacks = {
            "a soft prompt": solution.adaptation.prompt_length,
            "the readout, which this run needs": solution.readout,
            "this run's calibration of the labels": solution.calibration,
            "an adapter that acts on the answer alone": self.is_activated,
        }
        what = next((what for what, is_needed in lacks.items() if is_needed), None)
        if what:
            raise BbtIptError(f"The {form} format can't hold {what}. Use --format peft.")

    def check_same(self, loaded: FrozenModel) -> None:
        def read(model: FrozenModel, tuned: bool = False) -> np.ndarray:
            what = self.run.solution.adaptation if tuned else Prompts.none(self.info.hidden_size)
            with torch.no_grad():
                return model.log_probs(what, _PROBE).float().cpu().numpy()

        ours = read(self.with_own_weights, tuned=True)
        untuned = read(self.model)
        theirs = read(loaded)
        rounding = _ROUNDING.get(str(self.info.precision()), _ROUNDING_IN_LESS)
        if not abs(theirs - ours).max() <= _SHARE_OF_THE_EFFECT * abs(ours - untuned).max() + rounding:
            raise ValueError("it answers otherwise than the run")

    def like_the_model(self, changed: torch.nn.Module) -> FrozenModel:
        model = self.as_users_load_it
        info = self.info
        return FrozenModel(changed, model.encoder.tokenizer, info.family, info.name, type(model.path))

    def shared_run(self) -> Run:
        """Without the user's texts, and with no more of any path than its last name. The models' own must stay."""
        document = self.run.document
        config = document["config"] | {
            name: _each(_last_name, document["config"][name])
            for name in ("init", "subspace", "reward")
            if document["config"].get(name)
        }
        config |= {"wish": None} if "wish" in config else {}
        subspace = document["subspace"] and document["subspace"] | {"name": _last_name(document["subspace"]["name"])}
        rewards = [reward | {"name": _last_name(reward["name"])} for reward in document.get("rewards", ())]
        changed = {"config": config, "subspace": subspace, "rewards": rewards, "notes": []}
        # These two quote answers.
        changed["harm"] = document.get("harm") and document["harm"] | {"worst": None}
        changed["json_scores"] = document.get("json_scores") and document["json_scores"] | {
            "fields": {},
            "mistakes": [],
        }
        shared = document | changed | {"rows": document["rows"] | {"source": None}}
        record = files.validated(Path(folders.RUN_RECORD), RunRecord, shared)
        return Run(record, shared, self.run.solution, trained_on=self.run.trained_on, chosen_on=self.run.chosen_on)


def _each(change: Callable[[str], str], given: str | Sequence[str]) -> str | list[str]:
    return change(given) if isinstance(given, str) else list(map(change, given))


def _last_name(name: str) -> str:
    """A built-in reward's value is no path, and neither is a hub repository's name."""
    kind, equals, value = name.partition("=")
    if equals and kind.replace("-", "").isalpha():
        return f"schema={Path(value).name}" if kind == "schema" and not value.startswith("{") else name
    is_path = Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1 or ".py:" in name
    return Path(name).name if is_path or Path(name).exists() else name


@contextmanager
def trying(loader: str, advice: str) -> Iterator[None]:
    try:
        with quietly(), torch.no_grad():
            yield
    except BbtIptError:
        raise
    except Exception as error:  # each architecture fails in a way of its own
        raise BbtIptError(
            f"{loader} can't use this export ({first_line(error)}), so nothing was written. {advice}"
        ) from error
