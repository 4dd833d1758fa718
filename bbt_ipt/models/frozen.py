"""The only place where what is tuned meets tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.quiet import SharedChange, quietly
from bbt_ipt.core.records import Decoding, Family, Generated, Inputs
from bbt_ipt.models.adapting import AdapterEngine
from bbt_ipt.models.cuda_graphs import GraphedCall
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.generation import generate_batch
from bbt_ipt.models.identity import describe
from bbt_ipt.models.memory import TokenBudget
from bbt_ipt.models.paths.base import Scored, ScoringPath
from bbt_ipt.models.paths.choosing import choose_path
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed
from bbt_ipt.models.precision import in_bfloat16
from bbt_ipt.models.products import quick_products

_MOST_ANSWERS_AT_ONCE = 32_768  # a plan takes a few KB for each row and answer
# cuDNN's attention makes a plan for every new shape, and nearly every batch here has one.
_WITHOUT_CUDNN = SharedChange(
    partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
)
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

    def __init__(
        self, model: Any, tokenizer: Any, family: Family, name: str, path_type: type[ScoringPath] | None = None
    ) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.encoder = TextEncoder(tokenizer, model.config, family)
        lead = self.encoder.decoder_lead
        with self._evaluating(), quietly():
            self.path = path_type(model, lead) if path_type else choose_path(model, family, lead)
        self.info = describe(model, name, family, self.encoder.chat_frame)
        self.cuda_graphs = False
        self._plan = lru_cache(maxsize=4)(self._make_plan)
        self.budget = TokenBudget(self.device, self.info.hidden_size, self._plan.cache_clear)

    @cached_property
    def _rounded(self) -> "FrozenModel":
        rounded = in_bfloat16(self.model)
        return FrozenModel(rounded, self.encoder.tokenizer, self.info.family, self.info.name, type(self.path))

    def embed(self, ids: Sequence[int]) -> Tensor:
        return embed(self.model, id_tensor(ids, self.device)).detach().float()

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> Tensor:
        """float32 [K, N, C]. Differentiable.

        An entry is the log-probability of an answer among its row's candidates (-inf where a row
        has fewer than C). For generation it is the reference's mean log-probability per token.
        """
        if candidates.rough and self.info.search_dtype:
            return self._rounded.log_probs(replace(candidates, rough=False), inputs)
        if isinstance(candidates, Adapters) or not self.cuda_graphs:
            return self.read(candidates, inputs).scores
        prompts = candidates.values.to(self.device, self.model.dtype)
        with self._evaluating():
            return self.budget.fit(lambda: self._replay(prompts, inputs))

    def read(self, candidates: Adaptation, inputs: Inputs) -> Scored:
        """The scores, with the states that they were read from."""
        candidates, width = candidates.to(self.device, self.model.dtype), inputs.width
        if len(inputs) > (most := max(1, _MOST_ANSWERS_AT_ONCE // width)):
            parts = [
                self.read(candidates, inputs.take(range(len(inputs))[n : n + most]))
                for n in range(0, len(inputs), most)
            ]
            return Scored.join([Scored(F.pad(s, (0, width - s.shape[2]), value=-torch.inf), h) for s, h in parts], 1)

        def run() -> Scored:
            if isinstance(candidates, Adapters):
                return self.adapters.score(candidates, inputs, self.budget.tokens)
            plan = self._plan(inputs, len(candidates), candidates.prompt_length, self.budget.tokens)
            return self._run(plan, candidates.values)

        with self._evaluating():
            return self.budget.fit(run)

    @cached_property
    def adapters(self) -> AdapterEngine:
        return AdapterEngine(self.path, self.encoder)

    @torch.inference_mode()
    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        return [self._generate(one, inputs, decoding.max_new_tokens) for one in candidates.split(len(candidates))]

    def _generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[Generated]:
        candidate = candidate.to(self.device, self.model.dtype)
        prompt = (self.path.no_prompt() if isinstance(candidate, Adapters) else candidate.values)[0]
        rows = self.encoder.encode(inputs, len(prompt), max_new_tokens)
        sizes = [len(prompt) + len(row.context) + max_new_tokens for row in rows]

        def run() -> list[Generated]:
            texts: dict[int, Generated] = {}
            for group in self.path.group(rows, sizes, self.budget.tokens * _GENERATION_BUDGET_FACTOR):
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
            return self.budget.fit(run)

    def forget(self) -> None:
        self._plan.cache_clear()
        if "adapters" in vars(self):
            self.adapters.forget()

    def _replay(self, prompts: Tensor, inputs: Inputs) -> Tensor:
        plan = self._plan(inputs, len(prompts), prompts.shape[1], self.budget.tokens)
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
            with quick_products(self.device), _WITHOUT_CUDNN if self.device.type == "cuda" else nullcontext():
                yield
        finally:
            for module in training:
                module.training = True
