"""The table of methods. A method is one file and one row, and nothing else switches on a method's name.

It is light, so that `--help` and `compare` can read it.
"""

from collections.abc import Collection
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, NamedTuple

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.settings import RunSettings, flag
from bbt_ipt.optimizers import OPTIMIZERS

if TYPE_CHECKING:
    from bbt_ipt.tuning.methods.base import Method

OWN_OPTIMIZER = "custom"


class MethodRow(NamedTuple):
    implementation: str
    """As "module:class"."""
    needs: Literal["scores", "weights", "gradients", "encoder"] = "scores"
    """For scores it is handed a ForwardTrial, for an encoder an EncoderTrial, and else a GradientTrial."""
    searches: bool = False
    """Whether it tunes in a subspace. Those that do belong to `ist`, and the others to `baseline`."""
    calibrates: bool | None = None
    """None leaves it to the user."""
    reads_out: bool | None = None
    """Whether the readout goes on top. None leaves it to the user."""
    is_head: bool = False
    """Whether it is nothing but a head. `compare` sets such a method against others with theirs."""
    adapter_budget: int = 2000
    """The default, for a search in an adapter subspace."""
    uses_dev: bool = True
    takes_init: bool = False
    trains_weights: bool = False
    """Whether it trains, and so saves, a whole model."""
    changes_model: bool = False
    """Whether it predicts with weights of its own, which no server has."""
    budget: int | None = None
    """The default, for a baseline that searches."""
    also_uses: tuple[str, ...] = ()
    """Settings that the fields above don't imply."""
    reference: Literal["floor", "ceiling", "full"] | None = None
    """Its part in `compare`'s ratios."""

    @property
    def tunes(self) -> bool:
        return self.searches or self.needs_model or self.budget is not None

    @property
    def needs_model(self) -> bool:
        return self.needs in ("weights", "gradients")

    @property
    def backpropagates(self) -> bool:
        return self.needs == "gradients" or self.trains_weights

    def method(self) -> "Method":
        return resolve_name(self.implementation)()


_HERE = "bbt_ipt.tuning.methods"
_SEARCH = MethodRow(f"{_HERE}.black_box:BlackBoxSearch", searches=True, takes_init=True)

METHODS = {
    "zero-shot": MethodRow(
        f"{_HERE}.zero_shot:ZeroShot", calibrates=False, reads_out=False, uses_dev=False, reference="floor"
    ),
    "calibrated": MethodRow(f"{_HERE}.zero_shot:ZeroShot", calibrates=True, reads_out=False, uses_dev=False),
    "embedding-probe": MethodRow(
        f"{_HERE}.embedding_probe:EmbeddingProbe", "encoder", calibrates=False, reads_out=False, is_head=True
    ),
    "readout": MethodRow(f"{_HERE}.zero_shot:ZeroShot", calibrates=True, reads_out=True, is_head=True, uses_dev=False),
    "in-context": MethodRow(f"{_HERE}.in_context:InContext", reads_out=False),
    "surrogate": _SEARCH._replace(adapter_budget=200),
    OWN_OPTIMIZER: _SEARCH,
    "bbt": MethodRow(
        f"{_HERE}.bbt:BlackBoxTuning", budget=1200, also_uses=("budget", "dim", "population", "step_size")
    ),
    "mezo": MethodRow(f"{_HERE}.mezo:Mezo", "weights", changes_model=True),
    "adam": MethodRow(f"{_HERE}.adam:AdamInSubspace", "gradients", searches=True, takes_init=True, adapter_budget=150),
    "prompt-tuning": MethodRow(
        f"{_HERE}.prompt_tuning:PromptTuning", "gradients", takes_init=True, reference="ceiling"
    ),
    "lora": MethodRow(f"{_HERE}.lora:Lora", "gradients", changes_model=True),
    "fine-tuning": MethodRow(
        f"{_HERE}.fine_tuning:FineTuning", "gradients", trains_weights=True, changes_model=True, reference="full"
    ),
    "setfit": MethodRow(
        f"{_HERE}.setfit:SetFit",
        "encoder",
        calibrates=False,
        reads_out=False,
        is_head=True,
        uses_dev=False,
        trains_weights=True,
        also_uses=("steps", "learning_rate", "batch_rows", "max_tokens"),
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


def check_settings(settings: RunSettings) -> None:
    row = find_method(settings.method)
    if settings.loss == "metric" and row.needs == "gradients":
        raise BbtIptError(f"A metric has no gradient for {settings.method} to follow. Use cma, or another --loss.")
    if settings.init is not None and not row.takes_init:
        raise BbtIptError("--init goes on from a run. Use it with ist, or with --method prompt-tuning.")


def idle_settings(settings: RunSettings) -> set[str]:
    """Those that were given, and that the method has no use for."""
    row = find_method(settings.method)
    descends, reads_out = row.needs_model, settings.readout is not False and row.reads_out is not False
    uses = {
        ("budget", "start", "dim", "tune", "layers"): row.searches,
        ("population", "step_size"): row.searches and not descends and settings.method != OWN_OPTIMIZER,
        ("steps", "learning_rate"): descends,
        ("loss", "batch_rows"): row.tunes,
        ("prompt_length",): row.tunes and not row.changes_model,
        ("template", "instruction", "subspace", "max_tokens"): row.needs != "encoder",
        ("calibrate",): row.needs != "encoder" or not settings.calibrate,
        ("probe_model",): row.needs == "encoder",
        ("sentence_model",): reads_out and (bool(settings.readout) or settings.calibrate is not False),
    }
    idle = {name for names, used in uses.items() if not used for name in names}
    return (idle & settings.model_fields_set) - set(row.also_uses)


def warn_of_idle(names: Collection[str], user: str) -> None:
    """A refusal would break programs that pass one set of options to several methods."""
    if names:
        log.warning("%s has no use for %s. Leave that out.", user, ", ".join(sorted(map(flag, names))))
