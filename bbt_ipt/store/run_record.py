"""What run.json holds."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from bbt_ipt.core.records import Cost, Framing, ModelInfo, SentenceModel
from bbt_ipt.core.templates import check_template
from bbt_ipt.core.validation import Validated
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.json_answers import JsonScores
from bbt_ipt.measures.metrics import METRICS, RECOVERED, REWARD
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.store.findings import HarmFound
from bbt_ipt.store.migration import RUN_FORMAT

_OMITTED_IF_NONE: Any = Field(exclude_if=lambda value: value is None)


class StartAndResult(Validated):
    start_score: float
    test_score: float


class Ladder(Validated):
    """Test scores on the same rows. Those without the readout are calibrated if the run is."""

    untuned: float | None
    """A method that reads no language model has none."""
    start: float | None = None
    """Where the search began."""
    tuned: float
    untuned_readout: float | None
    tuned_readout: float | None


class Gain(Validated):
    points: float
    low: float
    high: float
    """A 95% interval, from the same resamples of the test rows for both sides."""
    beyond_noise: bool


class RewardScores(Validated):
    """Means on the test prompts. None where it applied to none of them."""

    name: str
    weight: float
    untuned: float | None
    tuned: float | None


class RowCounts(Validated):
    pool: int
    train: int
    dev: int
    test: int
    shots_digest: str
    test_digest: str
    source: dict[str, Any] | None
    """How to read the task again, if it came from a file."""
    label_column: str | None = None
    fitted: int | None = None
    """If the result was fitted again after the choice: on how many rows."""


class SubspaceUsed(Validated):
    name: str
    checksum: str
    dim: int
    unit: float = Field(default=1.0, gt=0, exclude_if=lambda unit: unit == 1)
    measured_dim: int = Field(default=0, ge=0, exclude_if=lambda dim: not dim)
    seed: Annotated[int | None, _OMITTED_IF_NONE] = None


class RunRecord(Validated):
    format: int = RUN_FORMAT
    task: str
    method: str
    label: str | None
    """The method's name in a sweep, if that is another."""
    seed: int
    metric: str
    start_score: float | None
    test_score: float | None
    """A `Classifier` holds no rows out, and has none."""
    uncalibrated: StartAndResult | None
    majority_score: float | None
    notes: list[str]
    test_resamples: list[float]
    train_loss: float
    start_dev_score: float
    dev_score: float
    z: list[float]
    calibration: Calibration | None
    learning_rate: float | None
    cost: Cost
    category: str
    rows: RowCounts
    framing: Framing
    prompt_length: int
    model: ModelInfo
    subspace: SubspaceUsed | None
    init: str | None
    """The method of the run that it started from."""
    config: dict[str, Any]
    """The method's settings, as they were then."""
    ran_on: str
    versions: dict[str, str]
    history: list[DevCheck]
    checksum: str
    kept_start: bool = False
    """Whether no point beat the first on the dev rows."""
    seals: dict[str, str] = {}
    dtype: str | None = None
    ladder: Ladder | None
    gains: dict[str, Gain] = {}
    """What each part earned, as the difference between two rungs."""
    rewards: list[RewardScores] = []
    user_score: float | None = None
    """What the user's own functions made of the test answers. It tells those functions from others."""
    reward_digest: str | None = None
    """Of the rewards' code."""
    exact_match: float | None = None
    """Beside a metric that gives credit for a part of an answer."""
    json_scores: JsonScores | None = None
    cut_answers: int = 0
    harm: HarmFound | None = None
    tokens_saved: int | None = None
    """In each request, by a baked prompt."""
    content_kept: float | None = None
    """On a few ordinary requests, the share of the answers' words that the untuned answers have too."""
    search_weight: float | None = None
    """The tuned model's share beside the readout."""
    weakest_labels: dict[str, float] = {}
    """Their F1 on the test rows."""
    confidence_quantiles: list[float] = []
    """On held-back rows, for abstaining."""
    tuned_resamples: Annotated[list[float] | None, _OMITTED_IF_NONE] = None
    """Those of `ladder.tuned`, if that is not the test score."""
    calibration_error: float | None = None
    sentence_model: Annotated[SentenceModel | None, _OMITTED_IF_NONE] = None
    seen: Annotated[bool | None, _OMITTED_IF_NONE] = None
    reconstructed_score: Annotated[float | None, _OMITTED_IF_NONE] = None
    shots_seen_by_msf: Annotated[int | None, _OMITTED_IF_NONE] = None
    loss_curve: Annotated[list[list[int | float]] | None, _OMITTED_IF_NONE] = None

    def shown(self, score: float | None, sign: str = "") -> str:
        """A reward is usually between 0 and 1, and needs another digit."""
        return "n/a" if score is None else f"{score:{sign}.{1 + (self.metric == REWARD)}f}"

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        framing = self.framing
        calibration = self.calibration
        check_template("framing.template", framing.template)
        labels = len(framing.labels)
        rules = {
            "framing.labels must be two or more different ones for classification, and else none": (
                len(set(framing.labels)) == labels != 1 and bool(labels) == (framing.kind == "classification")
            ),
            "framing.words needs a different word for each label": len(set(filter(None, framing.words)))
            == len(framing.words)
            == labels,
            "framing.max_tokens must be at least 8": framing.max_tokens >= 8,
            "framing.max_new_tokens must be above 0": framing.kind != "generation" or framing.max_new_tokens > 0,
            "framing.text_columns needs a name": bool(framing.text_columns),
            "calibration.bias needs a number for each label": not calibration or len(calibration.bias) == labels,
            "calibration.temperature must be above 0": not calibration or calibration.temperature > 0,
            "metric is not a known one": self.metric in (*METRICS, REWARD, RECOVERED),
            "z needs a number for each dimension of the subspace": not self.subspace
            or len(self.z) == self.subspace.dim,
            "history needs a check, each with as many numbers as z": (
                bool(self.history) and all(len(check.z or ()) == len(self.z) for check in self.history)
            ),
            "config.shots is needed": bool(self.config.get("shots")),
            "test_score, start_score, ladder and uncalibrated are needed": (
                not self.rows.test or None not in (self.test_score, self.start_score, self.ladder, self.uncalibrated)
            ),
        }
        broken = next((rule for rule, holds in rules.items() if not holds), None)
        if broken:
            raise ValueError(broken)
        return self
