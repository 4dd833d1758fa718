"""Where forward passes run. A backend is one file with a `connect(host, model_name)`, and one row here."""

from typing import Literal, NamedTuple

Ability = Literal["score", "generate", "states", "prompt", "adapter", "weights", "gradients"]
ABILITIES: dict[Ability, str] = {
    "score": "the likelihood of a given answer",
    "generate": "generated text",
    "states": "hidden states",
    "prompt": "soft prompts",
    "adapter": "adapters",
    "weights": "weights",
    "gradients": "gradients",
}
"""With the words for each in messages."""


class BackendRow(NamedTuple):
    connect: str
    """As "module:function". It is imported on first use, since some need an extra."""
    place: str | None = None
    """What a run records as `ran_on`. None is this process."""
    abilities: frozenset[Ability] = frozenset(ABILITIES) - {"weights", "gradients"}
    """Planning checks a job against these once, before anything is loaded."""


_HTTP = BackendRow("bbt_ipt.backends.http:connect", "server")
LOCAL, DASK = "local", "dask"
BACKENDS = {
    LOCAL: BackendRow("bbt_ipt.backends.local:connect", abilities=frozenset(ABILITIES)),
    "http": _HTTP,
    "https": _HTTP,
    DASK: BackendRow("bbt_ipt.backends.cluster:connect", "cluster", frozenset(ABILITIES)),
}
"""By the scheme of `--backend`."""
