"""GRPO (Shao et al., 2024) by TRL's own trainer, on a LoRA. It gets the search's prompts, rewards and guard."""

import copy
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.quiet import contained, quietly
from bbt_ipt.measures.selection import chosen
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.products import quick_products
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.base import RowTotals
from bbt_ipt.tuning.methods.lora import Lora
from bbt_ipt.tuning.methods.own_weights import tuned_weights
from bbt_ipt.tuning.methods.trainers import confined
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.trial import Fit, GradientTrial

RATE = 1e-3
GROUP = 8
GROUPS_PER_STEP = 2
_PASSES_PER_ANSWER = 3


class Grpo(Lora):
    def fit(self, trial: GradientTrial) -> Fit:
        if trial.info.family != "causal":
            raise UnusableTask("TRL's GRPO trains causal models only. Use a chat --model.")
        if trial.info.quantized:
            raise BbtIptError("TRL's GRPO can't train on quantized weights here. Leave out --quantize, or use ist.")
        if trial.settings.budget < 2:
            raise BbtIptError("GRPO compares answers with each other. Give a --budget of at least 2.")
        untuned = Prompts.none(trial.info.hidden_size)
        history = [replace(trial.evaluator, meter=Meter()).evaluate_and_check(untuned)]
        assert isinstance(trial.evaluator.objective, RewardObjective)
        trial.evaluator.objective.know_untuned(trial.evaluator.backend, untuned, _prompts_of(trial))
        model = self.private_copy(trial.model, trial.settings.seed, everywhere=True)
        self._train(model, trial)
        model.model.eval()
        history.append(replace(trial.evaluator, backend=LocalBackend(model)).check(untuned))
        weights = {name: weight.detach().cpu().numpy() for name, weight in tuned_weights(model).items()}
        start = Solution(untuned)
        return Fit(
            history=history, start=start, result=Solution(untuned, weights=weights) if chosen(history) else start
        )

    def _train(self, model: FrozenModel, trial: GradientTrial) -> None:
        trl = _library()
        settings = trial.settings
        rows = _prompts_of(trial)
        objective = trial.evaluator.objective
        assert isinstance(objective, RewardObjective)
        import datasets

        tokenizer = copy.deepcopy(model.encoder.tokenizer)
        stops = model.encoder.stops(True)
        tokenizer.eos_token_id = model.encoder.end_of_answer(True)[0]
        tokenizer.pad_token_id = stops[0]
        encoded = model.encoder.encode(rows.inputs, 0, rows.framing.max_new_tokens)
        prompts = [{"prompt": tokenizer.decode(row.context), "number": n} for n, row in enumerate(encoded)]
        group = min(GROUP, settings.budget)
        batch = group * min(GROUPS_PER_STEP, len(rows), settings.budget // group)

        def reward(completions: list[str], completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
            asked = [rows.rows[n] for n in number]
            answers = [model.encoder.generated(ids, rows.inputs) for ids in completion_ids]
            trial.meter.charge(answers=len(answers), forward=2 * len(answers), backward=len(answers))
            update(trial.meter.cost.answers, "")
            return objective.worth(asked, answers).tolist()

        with (
            contained("trl", "datasets", "accelerate"),
            quick_products(model.device, model.model.dtype),
            TemporaryDirectory() as scratch,
            track("Training with GRPO", settings.budget) as update,
        ):
            arguments = confined(trl.GRPOConfig, model.device)(
                output_dir=scratch,
                max_steps=settings.budget // batch,
                per_device_train_batch_size=group,
                gradient_accumulation_steps=batch // group,
                num_generations=group,
                max_completion_length=model.encoder.most_new_tokens(rows.framing.max_new_tokens),
                learning_rate=settings.learning_rate or RATE,
                seed=settings.seed,
                bf16=False,
                gradient_checkpointing=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            data = datasets.Dataset.from_list(prompts)
            trl.GRPOTrainer(model.model, reward, arguments, data, processing_class=tokenizer).train()

    def passes(self, settings: Any, rows: RowTotals) -> float:
        return _PASSES_PER_ANSWER * settings.budget


def _library() -> Any:
    try:
        with quietly():
            import trl
    except ImportError as error:
        raise BbtIptError("GRPO needs TRL. Install the grpo extra: pip install '.[grpo]'.") from error
    return trl


def _prompts_of(trial: GradientTrial) -> FramedRows:
    """All that a search would get, to judge on and to measure from."""
    more = trial.measuring.rows if trial.measuring else ()
    return replace(trial.train, rows=tuple(dict.fromkeys(trial.train.rows + more)))
