"""The only place where what is tuned meets tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Family, Inputs
from bbt_ipt.models.adapting import AdapterEngine
from bbt_ipt.models.cuda_graphs import GraphedCall
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.generation import generate_batch
from bbt_ipt.models.identity import describe
from bbt_ipt.models.paths.base import Scored
from bbt_ipt.models.paths.choosing import choose_path
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed

Result = TypeVar("Result")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # MPS and the CPU raise no special type
_CPU_TOKEN_BUDGET = 1536
_MOST_PROMPTS_AT_ONCE = 32
_GENERATION_BUDGET_FACTOR = 4  # decoding adds one token a row, so it needs more rows to keep busy


@dataclass
class _Plan:
    """Batches on the device, ready for any prompts of one shape."""

    prompts_at_once: int
    shared: Tensor
    batches: list[Any]
    original_order: Tensor
    graph: GraphedCall | None = None
    uses: int = 0


class FrozenModel:
    """A `transformers` model that reads [prompt][tokens], or runs under an adapter. It never changes the model."""

    def __init__(self, model: Any, tokenizer: Any, family: Family, name: str) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.encoder = TextEncoder(tokenizer, model.config, family)
        with self._evaluating(), quietly():
            self.path = choose_path(model, family, self.encoder.decoder_lead)
        self.info = describe(model, name, family, self.encoder.chat_frame)
        self.token_budget = _token_budget(self.device, self.info.hidden_size)
        self.cuda_graphs = False
        _keep_activations_mapped()
        self._plan = lru_cache(maxsize=4)(self._make_plan)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return embed(self.model, id_tensor(ids, self.device)).detach().float()

    def score(self, candidates: Adaptation, inputs: Inputs) -> Tensor:
        """float32 [K, N, C]. Differentiable.

        An entry is the log-probability of an answer among its row's candidates (-inf where a row
        has fewer than C). For generation it is the reference's mean log-probability per token.
        """
        if isinstance(candidates, Adapters) or not self.cuda_graphs:
            return self.read(candidates, inputs).scores
        prompts = candidates.values.to(self.device, self.model.dtype)
        with self._evaluating():
            return self.fitting_memory(lambda: self._replay(prompts, inputs))

    def read(self, candidates: Adaptation, inputs: Inputs) -> Scored:
        """The scores, with the states that they were read from."""
        candidates = candidates.to(self.device, self.model.dtype)

        def run() -> Scored:
            if isinstance(candidates, Adapters):
                return self.adapters.score(candidates, inputs, self.token_budget)
            plan = self._plan(inputs, len(candidates), candidates.prompt_length, self.token_budget)
            return self._run(plan, candidates.values)

        with self._evaluating():
            return self.fitting_memory(run)

    @cached_property
    def adapters(self) -> AdapterEngine:
        return AdapterEngine(self.path, self.encoder)

    @torch.inference_mode()
    def generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[str]:
        candidate = candidate.to(self.device, self.model.dtype)
        prompt = (self.path.no_prompt() if isinstance(candidate, Adapters) else candidate.values)[0]
        rows = self.encoder.encode(inputs, len(prompt), max_new_tokens)
        sizes = [len(prompt) + len(row.context) + max_new_tokens for row in rows]

        def run() -> list[str]:
            texts: dict[int, str] = {}
            for group in self.path.group(rows, sizes, self.token_budget * _GENERATION_BUDGET_FACTOR):
                batch = [rows[number] for number in group]
                with (
                    self.adapters.generating(candidate, len(batch))
                    if isinstance(candidate, Adapters)
                    else nullcontext()
                ):
                    made = generate_batch(self.model, self.encoder, prompt, batch, max_new_tokens)
                texts.update(zip(group, made, strict=True))
            return [texts[number] for number in range(len(rows))]

        with self._evaluating(), quietly():
            return self.fitting_memory(run)

    def forget(self) -> None:
        self._plan.cache_clear()
        if "adapters" in vars(self):
            self.adapters.forget()

    def fitting_memory(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, halving the token budget for good each time that memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error))):
                    raise
            if self.token_budget == 1:
                raise BbtIptError(
                    f"One row does not fit in the memory of {self.device}. Lower --max-tokens, "
                    "or use a smaller model or another --device."
                )
            self.token_budget //= 2
            self._plan.cache_clear()
            torch.cuda.empty_cache()
            log.info("Out of memory; going on with %d tokens a batch.", self.token_budget)

    def _replay(self, prompts: Tensor, inputs: Inputs) -> Tensor:
        plan = self._plan(inputs, len(prompts), prompts.shape[1], self.token_budget)
        plan.uses += 1
        can_capture = prompts.is_cuda and not self.path.equal_lengths_only and torch.is_inference_mode_enabled()
        if not (can_capture and plan.uses > 1):
            return self._run(plan, prompts).scores
        plan.graph = plan.graph or GraphedCall(lambda own: self._run(plan, own).scores, prompts)
        return plan.graph(prompts)

    def _run(self, plan: _Plan, prompts: Tensor) -> Scored:
        chunks = []
        for chunk in prompts.split(plan.prompts_at_once):
            begun = self.path.begin(chunk, plan.shared)
            chunks.append(Scored.join([self.path.score(begun, batch) for batch in plan.batches], 1))
        return Scored.join(chunks, 0).in_order(plan.original_order)

    @torch.inference_mode(False)  # a cached plan may later serve backprop
    def _make_plan(self, inputs: Inputs, prompts: int, prompt_length: int, budget: int) -> _Plan:
        rows = self.encoder.encode(inputs, prompt_length)
        shared = self.path.shared_tokens(rows)
        sizes = [self.path.size(row, prompt_length, len(shared)) for row in rows]
        most = max(1, min(_MOST_PROMPTS_AT_ONCE, budget * len(sizes) // sum(sizes), 2 * budget // max(sizes)))
        chunks = -(-prompts // most)
        at_once = -(-prompts // chunks)
        groups = self.path.group(rows, sizes, budget // at_once)
        batches = [
            self.path.prepare([rows[number] for number in group], prompt_length, len(shared), inputs.width)
            for group in groups
        ]
        order = id_tensor([number for group in groups for number in group], self.device)
        return _Plan(at_once, id_tensor(shared, self.device), batches, order.argsort())

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Dropout off, also in a model that its owner is training."""
        training = [module for module in self.model.modules() if module.training] if self.model.training else []
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


def _keep_activations_mapped() -> None:
    """glibc hands freed activations back to the system, and then faults them in again in the next layer.

    It keeps twice the largest block that it has seen freed, up to 32 MB; so it is shown one, never touched.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def _token_budget(device: torch.device, hidden_size: int) -> int:
    """On a CPU, what stays in cache. On a GPU, a share of the free memory."""
    if device.type == "cuda":
        live_bytes_per_token = 160 * hidden_size
        return max(1024, min(2**17, torch.cuda.mem_get_info(device)[0] // (2 * live_bytes_per_token)))
    return _CPU_TOKEN_BUDGET if device.type == "cpu" else 8192
