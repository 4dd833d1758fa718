"""The model and where it runs. Nothing is loaded until it is needed, and then only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

from bbt_ipt.backends import BACKENDS, DASK, LOCAL
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.settings import DEFAULT_MODEL, DTYPES, check_choice

if TYPE_CHECKING:
    from bbt_ipt.backends.cluster import Cluster
    from bbt_ipt.backends.protocol import Backend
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
    _models: dict[str, FrozenModel] = field(default_factory=dict, repr=False)
    _backends: dict[str, Backend] = field(default_factory=dict, repr=False)
    _sentence_encoders: dict[str, SentenceEncoder] = field(default_factory=dict, repr=False)
    _cluster: Cluster | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, DTYPES)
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
        if self.cuda_graphs and self.remote_place:
            log.warning("--cuda-graphs has no effect on a server or cluster.")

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
            model = load_model(name, self.device, self.dtype) if by_name else wrap_model(self.model, self.tokenizer)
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

        return load_encoder(self.name(default)) if isinstance(self.model, str | None) else self.local().encoder

    def sentence_encoder(self, name: str) -> SentenceEncoder:
        """It always runs here."""
        from bbt_ipt.models.loading import model_name
        from bbt_ipt.models.sentences import SentenceEncoder

        if model_name(name) not in self._sentence_encoders:
            self._sentence_encoders[model_name(name)] = SentenceEncoder(name, self.device)
        return self._sentence_encoders[model_name(name)]

    def cluster(self) -> Cluster:
        from bbt_ipt.backends.cluster import Cluster

        self._cluster = self._cluster or Cluster(self.backend, self.workers, self.device, self.dtype)
        return self._cluster

    def spread(self, job: Callable[..., Any], arguments: Sequence[tuple]) -> Iterator[tuple[int, Any]]:
        """Runs job(compute, *a) for each a, on the cluster if there is one. Yields (number, result)."""
        if self.on_cluster:
            from bbt_ipt.models.loading import model_name

            model = self.requested_model and model_name(self.requested_model)
            yield from self.cluster().spread(_on_worker, [(model, job, own) for own in arguments])
        else:
            yield from ((number, job(self, *own)) for number, own in enumerate(arguments))

    def refuse_server(self, what: str) -> None:
        if BACKENDS[self._scheme].scores_only:
            raise BbtIptError(
                f"{what} needs gradients, and a server gives only scores. "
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


def _on_worker(device: str, dtype: str, model: str | None, job: Callable[..., Any], arguments: tuple) -> Any:
    from bbt_ipt.backends.cluster import worker_models

    return job(Compute(model, device=device, dtype=dtype, _models=worker_models(device, dtype)), *arguments)
