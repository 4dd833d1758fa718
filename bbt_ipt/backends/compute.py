"""The model and where it runs. Nothing is loaded until it is needed, and then only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

from bbt_ipt.backends import BACKENDS, DASK, LOCAL
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.settings import DEFAULT_MODEL, DEVICE_MAPS, DTYPES, QUANTIZATIONS, Loading, check_choice

if TYPE_CHECKING:
    from bbt_ipt.backends.cluster import Cluster
    from bbt_ipt.backends.protocol import Backend
    from bbt_ipt.core.records import ModelInfo
    from bbt_ipt.models.encoding import TextEncoder
    from bbt_ipt.models.frozen import FrozenModel
    from bbt_ipt.models.sentences import SentenceEncoder


@dataclass
class Compute:
    model: Any = None
    """A name, a loaded `transformers` model, or None for the one that a subspace, run or server names."""
    tokenizer: Any = None
    device: str = "auto"
    dtype: str = "auto"
    backend: str | None = None
    workers: int | None = None
    cuda_graphs: bool = False
    quantize: str | None = None
    revision: str | None = None
    device_map: str | None = None
    _models: dict[str, FrozenModel] = field(default_factory=dict, repr=False)
    _backends: dict[str, Backend] = field(default_factory=dict, repr=False)
    _sentence_encoders: dict[str, SentenceEncoder] = field(default_factory=dict, repr=False)
    _cluster: Cluster | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, choices in (("dtype", DTYPES), ("quantize", QUANTIZATIONS), ("device_map", DEVICE_MAPS)):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        if self.device_map and (self.device != "auto" or self.workers):
            raise BbtIptError("--device-map spreads one model over all GPUs. Leave out --device and --workers.")
        self.backend = None if self.backend == LOCAL else self.backend
        if self.backend and ("://" not in self.backend or self._scheme not in BACKENDS):
            forms = ", ".join(f"{scheme}://HOST:PORT" for scheme in BACKENDS if scheme != LOCAL)
            raise BbtIptError(f"--backend takes one of {forms}.")
        if self.backend and self.workers is not None:
            raise BbtIptError("--workers starts a cluster of its own. Use it or --backend, not both.")
        if self.workers is not None and not 1 <= self.workers <= 256:
            raise BbtIptError(f"--workers is {self.workers}. Give a number from 1 to 256.")
        if (self.backend or self.workers) and not isinstance(self.model, str | None):
            raise BbtIptError("A model loaded here cannot run on a server or cluster. Pass its name.")
        by_name = isinstance(self.model, str | None)
        if self.tokenizer is not None and by_name:
            log.warning("tokenizer goes with a loaded model. A model that is named brings its own.")
        if self.dtype != "auto" and (not by_name or BACKENDS[self._scheme].scores_only):
            log.warning("--dtype has no effect: a loaded model, or a server's, stays in its own precision.")
        on_server = BACKENDS[self._scheme].scores_only
        if (self.quantize or self.revision or self.device_map) and (on_server or not by_name):
            raise BbtIptError("--quantize, --revision and --device-map act when a model is loaded. Give them there.")
        if self.cuda_graphs and on_server:
            log.warning("--cuda-graphs has no effect on a server. Give it to `bbt-ipt serve`.")

    @classmethod
    def for_run(cls, info: ModelInfo, **placement: Any) -> Self:
        """Loads the model as the run did, unless told otherwise."""
        compute = cls(**placement)
        if isinstance(compute.model, str | None) and not BACKENDS[compute._scheme].scores_only:
            compute.revision = compute.revision or (info.revision if compute.model in (None, info.name) else None)
            if info.quantized in QUANTIZATIONS and compute.dtype == "auto" and not compute.quantize:
                compute.quantize, compute.dtype = info.quantized, info.dtype or "auto"
        return compute

    @property
    def loading(self) -> Loading:
        return Loading(**{name: getattr(self, name) for name in Loading._fields})

    @property
    def _scheme(self) -> str:
        return self.backend.partition("://")[0] if self.backend else DASK if self.workers else LOCAL

    @property
    def on_cluster(self) -> bool:
        return self._scheme == DASK

    @property
    def remote_place(self) -> str | None:
        return BACKENDS[self._scheme].place

    @property
    def requested_model(self) -> str | None:
        return self.model if isinstance(self.model, str | None) else self.model.name_or_path

    def name(self, default: str | None = None) -> str:
        return self.requested_model or default or DEFAULT_MODEL

    def local(self, default: str | None = None) -> FrozenModel:
        from bbt_ipt.models.loading import load_model, wrap_model

        name = self.name(default)
        if name not in self._models:
            by_name = isinstance(self.model, str | None)
            model = load_model(name, self.loading) if by_name else wrap_model(self.model, self.tokenizer)
            model.cuda_graphs = self.cuda_graphs
            self._models[name] = model
        return self._models[name]

    def forward_only(self, default: str | None = None) -> Backend:
        name = self.name(default)
        if name not in self._backends:
            self._backends[name] = resolve_name(BACKENDS[self._scheme].connect)(self, name)
        return self._backends[name]

    def text_encoder(self, default: str | None = None) -> TextEncoder:
        """The tokenizer side alone, without reading any weights."""
        from bbt_ipt.models.loading import load_encoder

        by_name = isinstance(self.model, str | None)
        return load_encoder(self.name(default), self.revision) if by_name else self.local().encoder

    def sentence_encoder(self, name: str) -> SentenceEncoder:
        """It always runs here."""
        from bbt_ipt.models.loading import model_name
        from bbt_ipt.models.sentences import SentenceEncoder

        if model_name(name) not in self._sentence_encoders:
            self._sentence_encoders[model_name(name)] = SentenceEncoder(name, self.device)
        return self._sentence_encoders[model_name(name)]

    def cluster(self) -> Cluster:
        from bbt_ipt.backends.cluster import Cluster

        self._cluster = self._cluster or Cluster(self.backend, self.workers, self.loading)
        return self._cluster

    def spread(self, job: Callable[..., Any], arguments: Sequence[tuple]) -> Iterator[tuple[int, Any]]:
        """Runs job(compute, *a) for each a, on the cluster if there is one. Yields (number, result)."""
        if self.on_cluster:
            from bbt_ipt.models.loading import model_name

            model = self.requested_model and model_name(self.requested_model)
            yield from self.cluster().spread(_on_worker, [(model, job, own) for own in arguments])
        else:
            yield from ((number, job(self, *own)) for number, own in enumerate(arguments))

    def refuse_server(self, what: str, needs: str = "gradients") -> None:
        if BACKENDS[self._scheme].scores_only:
            raise BbtIptError(
                f"{what} needs {needs}, and a server gives only scores. "
                "Use a gradient-free optimizer, or leave out --backend."
            )

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()
        if self._cluster:
            self._cluster.close()
        self._backends, self._cluster = {}, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _on_worker(how: Loading, model: str | None, job: Callable[..., Any], arguments: tuple) -> Any:
    from bbt_ipt.backends.cluster import worker_models

    return job(Compute(model, **how._asdict(), _models=worker_models(how)), *arguments)
