"""SetFit (Tunstall et al., 2022), by its own library: the encoder is fine-tuned on pairs of rows, under a probe.

It chooses nothing on dev, so it trains on the dev rows too, as the readout does.
"""

import math
from dataclasses import asdict, replace
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import track
from bbt_ipt.core.quiet import contained, quietly
from bbt_ipt.core.run_settings import SetFitSettings
from bbt_ipt.core.settings import GRADIENT_BATCH_ROWS
from bbt_ipt.heads.probe import Probe
from bbt_ipt.models.products import quick_products
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.base import RowTotals
from bbt_ipt.tuning.methods.embedding_probe import EmbeddingProbe, judged, probe_predictor
from bbt_ipt.tuning.methods.trainers import confined
from bbt_ipt.tuning.predictors import Predictor
from bbt_ipt.tuning.trial import EncoderTrial, Fit

_BODY = "body/"
_STEP_PASSES = 4.0
# On held-out tasks these are as good as its authors' 40 pairs at 2e-5.
_PAIRS_PER_ROW = 10
_RATE = 1e-4


class SetFit(EmbeddingProbe):
    def fit(self, trial: EncoderTrial) -> Fit:
        rows = FramedRows(trial.train.framing, tuple(dict.fromkeys(trial.train.rows + trial.dev.rows)))
        size, steps = self._size(trial.settings, len(rows))
        body = self._tuned_body(trial, rows, size, steps)
        paired = 2 * size * steps
        trial.meter.charge(evaluations=1, dev_evaluations=1, forward=paired + len(rows), backward=paired)
        embedded = trial.encoder.with_weights(body).embed(rows.texts)
        probe = Probe.fit(embedded, rows.targets, labels=len(rows.framing.labels), strength=1.0)
        solution = Solution(Prompts.none(embedded.shape[1]), weights=asdict(probe) | files.nest(_BODY, body))
        check = judged(probe, replace(trial, train=rows, dev=rows), embedded, embedded)
        return Fit(history=[check], start=solution, result=solution, trained_on_dev=True)

    def _size(self, settings: SetFitSettings, rows: int) -> tuple[int, int]:
        """The pairs in a batch, and the steps."""
        size = settings.batch_rows or GRADIENT_BATCH_ROWS
        return size, settings.steps or math.ceil(_PAIRS_PER_ROW * rows / size)

    def _tuned_body(self, trial: EncoderTrial, rows: FramedRows, size: int, steps: int) -> files.Arrays:
        setfit = _library()
        encoder = trial.encoder
        if encoder.has_other_weights:
            raise BbtIptError(f"{encoder.info.name} has dense layers, which SetFit here can't save. Use another.")
        from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments

        arguments_of_its_trainer = confined(SentenceTransformerTrainingArguments, encoder.device)
        with (
            contained("setfit", "sentence_transformers"),
            TemporaryDirectory() as scratch,
            track("Training SetFit"),
            quick_products(encoder.device),
            # SetFit makes these itself, and passes no device on.
            patch.object(setfit.trainer, "SentenceTransformerTrainingArguments", arguments_of_its_trainer),
        ):
            body = SentenceTransformer(encoder.info.name, device=str(encoder.device), local_files_only=True).float()
            body.max_seq_length = min(encoder.recipe.max_tokens, trial.settings.max_tokens)
            arguments = setfit.TrainingArguments(
                output_dir=scratch,
                batch_size=size,
                num_iterations=math.ceil(steps * size / len(rows) / 2),  # each gives a row two pairs
                max_steps=steps,
                body_learning_rate=trial.settings.learning_rate or _RATE,
                seed=trial.settings.seed,
                save_strategy="no",
                report_to="none",
                show_progress_bar=False,
            )
            trainer = setfit.Trainer(model=setfit.SetFitModel(body), args=arguments)
            trainer.train_embeddings(
                [encoder.recipe.prefix + encoder.shortened(text) for text in rows.texts], rows.targets.tolist()
            )
        return {name: weight.detach().cpu().numpy() for name, weight in body[0].auto_model.state_dict().items()}

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        probe = Probe(solution.weights["coefficients"], solution.weights["intercepts"])
        return probe_predictor(probe, source.encoder.with_weights(files.unnest(_BODY, solution.weights)))

    def passes(self, settings: SetFitSettings, rows: RowTotals) -> float:
        return 2 * math.prod(self._size(settings, rows.train + rows.dev)) * _STEP_PASSES


def _library() -> Any:
    try:
        with quietly():
            import setfit
    except ImportError as error:
        raise BbtIptError("SetFit needs its library. Install the setfit extra: pip install '.[setfit]'.") from error
    return setfit
