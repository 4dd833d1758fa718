"""Where forward passes run. A backend is one file with a `connect(host, model_name)`, and one row here."""

from typing import Literal, NamedTuple

Ability = Literal["score", "generate", "states", "prompt", "adapter", "lora", "measure", "weights", "gradients"]
ABILITIES: dict[Ability, str] = {
    "score": "the likelihood of a given answer",
    "generate": "generated text",
    "states": "hidden states",
    "prompt": "soft prompts",
    "adapter": "adapters of the answer alone",
    "lora": "LoRAs",
    "measure": "measured directions",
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

    @property
    def only_text(self) -> bool:
        """Such a server is not ours, and can't say which weights it holds."""
        return "score" not in self.abilities


_HTTP = BackendRow("bbt_ipt.backends.http:connect", "server")
_LLAMA_CPP = BackendRow("bbt_ipt.backends.llama_cpp:LlamaCpp", "llama.cpp", frozenset({"generate", "lora"}))
_VLLM = _LLAMA_CPP._replace(connect="bbt_ipt.backends.vllm:Vllm", place="vllm")
LOCAL = "local"
DASK = "dask"
BACKENDS = {
    LOCAL: BackendRow("bbt_ipt.backends.local:connect", abilities=frozenset(ABILITIES)),
    "http": _HTTP,
    "https": _HTTP,
    "llama.cpp": _LLAMA_CPP,
    "llama.cpp+https": _LLAMA_CPP,
    "vllm": _VLLM,
    "vllm+https": _VLLM,
    DASK: BackendRow("bbt_ipt.backends.cluster:connect", "cluster", frozenset(ABILITIES)),
}
"""By the scheme of `--backend`."""
