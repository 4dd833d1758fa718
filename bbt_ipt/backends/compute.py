"""Holds the models and connections that a placement calls for. Each is made when first needed, and only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

from bbt_ipt.backends.placement import Placement
from bbt_ipt.core.settings import Loading

if TYPE_CHECKING:
    from bbt_ipt.backends.cluster import Cluster
    from bbt_ipt.backends.protocol import Backend, Expected
    from bbt_ipt.core.records import ModelInfo
    from bbt_ipt.models.encoding import TextEncoder
    from bbt_ipt.models.frozen import FrozenModel
    from bbt_ipt.models.sentences import SentenceEncoder


class Compute:
    def __init__(self, model: Any = None, **placement: Any) -> None:
        self.placement = Placement(model, **placement)
        self.placement.check()
        self._models: dict[str, FrozenModel] = {}
        self._backends: dict[str, Backend] = {}
        self._sentence_encoders: dict[str, SentenceEncoder] = {}
        self._cluster: Cluster | None = None
        self.expected: Expected | None = None

    @classmethod
    def for_run(cls, info: ModelInfo, **placement: Any) -> Self:
        compute = cls(**placement)
        compute.placement = compute.placement.as_for(info)
        return compute

    def local(self, default: str | None = None) -> FrozenModel:
        from bbt_ipt.models.loading import load_model, wrap_model

        asked = self.placement
        name = self.placement.name(default)
        if name not in self._models:
            model = load_model(name, asked.loading) if asked.is_by_name else wrap_model(asked.model, asked.tokenizer)
            self._models[name] = model
        return self._models[name]

    def forward_only(self, default: str | None = None, expected: Expected | None = None) -> Backend:
        key = name = self.placement.name(default)
        if expected and self.placement.row.only_text:
            self.expected = expected
            key = repr((name, expected.subspace and expected.subspace.checksum, expected.run, expected.is_tuned))
        if key not in self._backends:
            self._backends[key] = resolve_name(self.placement.row.connect)(self, name)
        return self._backends[key]

    def text_encoder(self, default: str | None = None) -> TextEncoder:
        """The tokenizer side alone, without reading any weights."""
        from bbt_ipt.models.loading import load_encoder

        asked = self.placement
        return (
            load_encoder(
                asked.name(default), asked.revision or (self.expected and self.expected.model.revision) or None
            )
            if asked.is_by_name
            else self.local().encoder
        )

    def sentence_encoder(self, name: str) -> SentenceEncoder:
        """It always runs here."""
        from bbt_ipt.models.loading import model_name
        from bbt_ipt.models.sentences import SentenceEncoder

        if model_name(name) not in self._sentence_encoders:
            self._sentence_encoders[model_name(name)] = SentenceEncoder(name, self.placement.device)
        return self._sentence_encoders[model_name(name)]

    def cluster(self) -> Cluster:
        from bbt_ipt.backends.cluster import Cluster

        asked = self.placement
        self._cluster = self._cluster or Cluster(asked.address, asked.workers, asked.loading)
        return self._cluster

    def spread(self, job: Callable[..., Any], arguments: Sequence[tuple]) -> Iterator[tuple[int, Any]]:
        """Runs job(compute, *a) for each a, on the cluster if there is one. Yields (number, result)."""
        if self.placement.on_cluster:
            from bbt_ipt.models.loading import model_name

            model = (name := self.placement.requested_model) and model_name(name)
            yield from self.cluster().spread(_on_worker, [(model, job, argument) for argument in arguments])
        else:
            yield from ((number, job(self, *argument)) for number, argument in enumerate(arguments))

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()
        if self._cluster:
            self._cluster.close()
        self._backends = {}
        self._cluster = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _on_worker(how: Loading, model: str | None, job: Callable[..., Any], arguments: tuple) -> Any:
    from bbt_ipt.backends.cluster import worker_models

    compute = Compute(model, **how._asdict())
    compute._models = worker_models(how)
    return job(compute, *arguments)
