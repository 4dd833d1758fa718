"""Which model is wanted and where it runs, as the user said it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from bbt_ipt.backends import ABILITIES, BACKENDS, DASK, LOCAL, Ability, BackendRow
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.core.settings import DEFAULT_MODEL, DEVICE_MAPS, DTYPES, QUANTIZATIONS, Loading, check_choice


@dataclass(frozen=True)
class Placement:
    model: Any = None
    """A name, a loaded `transformers` model, or None for the one that a subspace, run or server names."""
    tokenizer: Any = None
    device: str = "auto"
    dtype: str = "auto"
    backend: str | None = None
    workers: int | None = None
    quantize: str | None = None
    revision: str | None = None
    device_map: str | None = None

    def check(self) -> None:
        for name, choices in (("dtype", DTYPES), ("quantize", QUANTIZATIONS), ("device_map", DEVICE_MAPS)):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        if self.device_map and (self.device != "auto" or self.workers):
            raise BbtIptError("--device-map spreads one model over all GPUs. Leave out --device and --workers.")
        if self.address and ("://" not in self.address or self.scheme not in BACKENDS):
            forms = ", ".join(f"{scheme}://HOST:PORT" for scheme in BACKENDS if scheme != LOCAL)
            raise BbtIptError(f"--backend takes one of {forms}.")
        if self.address and self.workers is not None:
            raise BbtIptError("--workers starts a cluster of its own. Use it or --backend, not both.")
        if self.workers is not None and not 1 <= self.workers <= 256:
            raise BbtIptError(f"--workers is {self.workers}. Give a number from 1 to 256.")
        if self.scheme != LOCAL and not self.is_by_name:
            raise BbtIptError("A model loaded here cannot run on a server or cluster. Pass its name.")
        if self.tokenizer is not None and self.is_by_name:
            log.warning("tokenizer goes with a loaded model. A model that is named brings its own.")
        if self.dtype != "auto" and not self._loads_the_model:
            log.warning("--dtype has no effect: a loaded model, or a server's, stays in its own precision.")
        if (self.quantize or self.revision or self.device_map) and not self._loads_the_model:
            raise BbtIptError("--quantize, --revision and --device-map act when a model is loaded. Give them there.")

    def as_for(self, info: ModelInfo) -> Self:
        """Loads the model as a run did, unless told otherwise."""
        if not self._loads_the_model:
            return self
        placement = replace(
            self, revision=self.revision or (info.revision if self.model in (None, info.name) else None)
        )
        if info.quantized in QUANTIZATIONS and self.dtype == "auto" and not self.quantize:
            return replace(placement, quantize=info.quantized, dtype=info.dtype or "auto")
        return placement

    def can(self, ability: Ability) -> bool:
        return ability in self.row.abilities

    def require(self, ability: Ability, what: str, otherwise: str = "Use a gradient-free optimizer") -> None:
        if not self.can(ability):
            raise BbtIptError(
                f"{what} needs {ABILITIES[ability]}, which {self.scheme}:// does not offer. "
                f"{otherwise}, or leave out --backend."
            )

    @property
    def address(self) -> str | None:
        return None if self.backend == LOCAL else self.backend

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0] if self.address else DASK if self.workers else LOCAL

    @property
    def row(self) -> BackendRow:
        return BACKENDS[self.scheme]

    @property
    def on_cluster(self) -> bool:
        return self.scheme == DASK

    @property
    def is_by_name(self) -> bool:
        return isinstance(self.model, str | None)

    @property
    def _loads_the_model(self) -> bool:
        return self.is_by_name and self.can("weights")

    @property
    def loading(self) -> Loading:
        return Loading(**{name: getattr(self, name) for name in Loading._fields})

    @property
    def requested_model(self) -> str | None:
        return self.model if self.is_by_name else self.model.name_or_path

    def name(self, default: str | None = None) -> str:
        return self.requested_model or default or DEFAULT_MODEL
