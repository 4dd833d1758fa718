"""The table of methods. A method is one file and one row, and nothing else switches on a method's name.

It is light, so that `--help` and `compare` can read it.
"""

from collections.abc import Collection, Iterable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bbt_ipt.core import run_settings
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.run_settings import RunSettings
from bbt_ipt.core.settings import flag
from bbt_ipt.optimizers import OPTIMIZERS

if TYPE_CHECKING:
    from bbt_ipt.tuning.methods.base import Method

REWARD_BUDGET = 2000
"""In generated answers."""
OWN_OPTIMIZER = "custom"


class MethodRow(NamedTuple):
    implementation: str
    """As "module:class"."""
    settings: type[RunSettings] = run_settings.ModelSettings
    needs: Literal["passes", "weights", "gradients", "encoder"] = "passes"
    """For forward passes it is handed a ForwardTrial, for an encoder an EncoderTrial, and else a GradientTrial."""
    calibrates: bool | None = None
    """None leaves it to the user."""
    calibrates_by_default: bool = True
    reads_out: bool | None = None
    """Whether the readout goes on top. None leaves it to the user."""
    is_head: bool = False
    """Whether it is nothing but a head. `compare` sets such a method against others with theirs."""
    budgets: Mapping[str, int] = {"prompt": 120, "adapter": 2000, "lora": 200}
    """The default, by what is tuned."""
    uses_dev: bool = True
    trains_weights: bool = False
    """Whether it trains, and so saves, a whole model."""
    changes_model: bool = False
    """Whether it predicts with weights of its own, which no server has."""
    rewards: Literal["never", "also", "only"] = "never"
    """Whether it can work from a reward in place of answers."""
    reference: Literal["floor", "ceiling", "full"] | None = None
    """Its part in `compare`'s ratios."""

    @property
    def searches(self) -> bool:
        """Whether it tunes in a subspace. Those that do belong to `ist`, and the others to `baseline`."""
        return issubclass(self.settings, run_settings.SubspaceSettings)

    @property
    def tunes(self) -> bool:
        return issubclass(self.settings, run_settings.TuningSettings | run_settings.GrpoSettings)

    @property
    def needs_model(self) -> bool:
        return self.needs in ("weights", "gradients")

    @property
    def backpropagates(self) -> bool:
        return self.needs == "gradients" or self.trains_weights

    def method(self) -> "Method":
        return resolve_name(self.implementation)()


_HERE = "bbt_ipt.tuning.methods"
_SEARCH = MethodRow(f"{_HERE}.black_box:BlackBoxSearch", run_settings.SearchSettings, rewards="also")
_UNTUNED = MethodRow(f"{_HERE}.zero_shot:ZeroShot", calibrates=True, reads_out=False, uses_dev=False)
_PROBE = MethodRow(
    f"{_HERE}.embedding_probe:EmbeddingProbe",
    run_settings.ProbeSettings,
    "encoder",
    calibrates=False,
    reads_out=False,
    is_head=True,
)
_LORA = MethodRow(f"{_HERE}.lora:Lora", run_settings.WeightSettings, "gradients", changes_model=True)
METHODS = {
    "zero-shot": _UNTUNED._replace(calibrates=False, reference="floor", rewards="also"),
    "calibrated": _UNTUNED,
    "embedding-probe": _PROBE,
    "readout": _UNTUNED._replace(reads_out=True, is_head=True),
    "best-of-n": MethodRow(f"{_HERE}.best_of_n:BestOfN", run_settings.BestOfNSettings, uses_dev=False, rewards="only"),
    "in-context": MethodRow(f"{_HERE}.in_context:InContext", reads_out=False),
    "surrogate": _SEARCH._replace(budgets={"prompt": 120, "adapter": 200, "lora": 100}),
    OWN_OPTIMIZER: _SEARCH._replace(settings=run_settings.SubspaceSettings),
    "bbt": MethodRow(f"{_HERE}.bbt:BlackBoxTuning", run_settings.BbtSettings, budgets={"prompt": 1200}, rewards="also"),
    "mezo": _LORA._replace(implementation=f"{_HERE}.mezo:Mezo", needs="weights"),
    "adam": MethodRow(
        f"{_HERE}.adam:AdamInSubspace",
        run_settings.AdamSettings,
        "gradients",
        budgets={"prompt": 120, "adapter": 150, "lora": 100},
    ),
    "prompt-tuning": MethodRow(
        f"{_HERE}.prompt_tuning:PromptTuning",
        run_settings.PromptTuningSettings,
        "gradients",
        reference="ceiling",
        calibrates_by_default=False,
    ),
    "lora": _LORA,
    "grpo": _LORA._replace(implementation=f"{_HERE}.grpo:Grpo", settings=run_settings.GrpoSettings, rewards="only"),
    "fine-tuning": _LORA._replace(
        implementation=f"{_HERE}.fine_tuning:FineTuning", trains_weights=True, reference="full"
    ),
    "setfit": _PROBE._replace(
        implementation=f"{_HERE}.setfit:SetFit",
        settings=run_settings.SetFitSettings,
        uses_dev=False,
        trains_weights=True,
    ),
}
"""In the order of `compare`'s tables. Every row of OPTIMIZERS is a method too."""


def optimizer_names() -> list[str]:
    others = (name for name, row in METHODS.items() if row.searches and name != OWN_OPTIMIZER)
    return list(dict.fromkeys([*OPTIMIZERS, *others]))


def baseline_names() -> list[str]:
    return [name for name, row in METHODS.items() if not row.searches]


def row_or_search(name: str) -> MethodRow:
    """For reading records, which may name an optimizer that is not installed here."""
    return METHODS.get(name, _SEARCH)


def find_method(name: str) -> MethodRow:
    if name not in METHODS and name not in OPTIMIZERS:
        raise BbtIptError(f"There is no method {name!r} in this release. Upgrade bbt-ipt.")
    return row_or_search(name)


def setting_fields(methods: Iterable[str] = METHODS) -> dict[str, Any]:
    """Every setting that one of these methods has."""
    return {name: field for method in methods for name, field in find_method(method).settings.model_fields.items()}


def settings_from(given: Mapping[str, Any]) -> tuple[RunSettings, set[str]]:
    """The settings of the method that `given` names, and the names in it that the method has no use for."""
    settings = find_method(given.get("method", "surrogate")).settings
    idle = set(given) - set(settings.model_fields)
    if "init" in idle:
        raise BbtIptError("--init goes on from a run. Use it with ist, or with --method prompt-tuning.")
    return settings.given(**{name: value for name, value in given.items() if name not in idle}), idle


def warn_of_idle(names: Collection[str], user: str) -> None:
    """A refusal would break programs that pass one set of options to several methods."""
    if names:
        log.warning("%s has no use for %s. Leave that out.", user, ", ".join(sorted(map(flag, names))))
