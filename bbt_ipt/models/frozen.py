"""The only place where what is tuned meets tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.progress import track, tracked
from bbt_ipt.core.quiet import SharedChange, quietly
from bbt_ipt.core.records import Decoding, Family, Generated, Inputs
from bbt_ipt.models.adapting import AdapterEngine
from bbt_ipt.models.decoding import Decoder
from bbt_ipt.models.encoding import Encoded, TextEncoder
from bbt_ipt.models.generation import generate_batch, ignores_padding
from bbt_ipt.models.identity import describe
from bbt_ipt.models.mapped import MappedWeight, low_precision
from bbt_ipt.models.memory import TokenBudget, keep_few_kernels
from bbt_ipt.models.paths.base import Scored, ScoringPath, StagedPath
from bbt_ipt.models.paths.causal import CausalPath
from bbt_ipt.models.paths.choosing import PLAIN_PATHS, check_takes_soft_prompts, choose_path
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed
from bbt_ipt.models.picking import Answer
from bbt_ipt.models.places import Place, find_places, fitting, hooked, updating
from bbt_ipt.models.products import quick_products
from bbt_ipt.models.token_losses import TokenLosses
from bbt_ipt.models.tokenizing import Ids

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


def _acts_on_answers(candidates: Adaptation) -> bool:
    return isinstance(candidates, Adapters) and not (candidates.everywhere or candidates.changes_nothing)


class FrozenModel:
    """A `transformers` model that reads [prompt][tokens], or runs under an adapter. It never changes the model."""

    def __init__(
        self, model: Any, tokenizer: Any, family: Family, name: str, path_type: type[ScoringPath] | None = None
    ) -> None:
        keep_few_kernels()
        self.model = model
        self.original = self
        """For a private copy whose weights are tuned, the model that it was copied from."""
        self.device: torch.device = model.device
        self._is_mapped = isinstance(model.get_input_embeddings().weight, MappedWeight)
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self.encoder = TextEncoder(tokenizer, model.config, family, [ends] if isinstance(ends, int) else ends or ())
        lead = self.encoder.decoder_lead
        with self.evaluating(), quietly():
            self.path = path_type(model, lead) if path_type else choose_path(model, family, lead)
        self.info = replace(
            describe(model, name, family),
            chat=self.encoder.chat,
            chat_frame=self.encoder.chat_frame,
            thinking_frame=self.encoder.thinking_frame,
            context_tokens=self.encoder.limit,
            default_system_tokens=self.encoder.default_system_tokens(),
        )
        self._has_taken_soft_prompts = False
        self._plan = lru_cache(maxsize=4)(self._make_plan)
        self.budget = TokenBudget(model, self.info.hidden_size, self._plan.cache_clear)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return embed(self.model, id_tensor(ids, self.device)).detach().float()

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> Tensor:
        """float32 [K, N, C]. Differentiable.

        An entry is the log-probability of an answer among its row's candidates (-inf where a row
        has fewer than C). For generation it is the reference's mean log-probability per token;
        or, where rows have a teacher's prompt, minus the mean divergence from that teacher.
        """
        if inputs.examples[0].teacher_prompt:
            by_row = self._by_token(self.token_losses.divergences, candidates, inputs)
            return -torch.stack([losses.mean(1) for losses in by_row], 1)[..., None]
        if candidates.approximate and type(candidates) is Adapters:
            # The top layers change little in how the text is read, and leaving that out saves nearly all the work.
            return self.read(replace(candidates, everywhere=False), inputs).scores
        with self.precision_for(candidates):
            return self.read(candidates, inputs).scores

    def cross_entropies(self, candidates: Adaptation, inputs: Inputs) -> Tensor:
        """[K, the tokens of all the rows' answers]"""
        return torch.cat(self._by_token(self.token_losses.cross_entropies, candidates, inputs), 1)

    def _by_token(
        self, losses: Callable[[Adaptation, Inputs], list[Tensor]], candidates: Adaptation, inputs: Inputs
    ) -> list[Tensor]:
        with self.evaluating(), self.precision_for(candidates):
            return self.budget.fit(partial(losses, candidates.to(self.device, self.model.dtype), inputs))

    @cached_property
    def token_losses(self) -> TokenLosses:
        return TokenLosses(self)

    def precision_for(self, candidates: Adaptation) -> AbstractContextManager[None]:
        return low_precision(candidates.approximate and self.info.search_dtype is not None)

    def read(self, candidates: Adaptation, inputs: Inputs) -> Scored:
        """The scores, with the states that they were read from."""
        candidates = candidates.to(self.device, self.model.dtype)
        width = inputs.width
        if len(inputs) > (most := max(1, _MOST_ANSWERS_AT_ONCE // width)):
            parts = [
                self.read(candidates, inputs.take(range(len(inputs))[n : n + most]))
                for n in range(0, len(inputs), most)
            ]
            return Scored.join([Scored(F.pad(s, (0, width - s.shape[2]), value=-torch.inf), h) for s, h in parts], 1)

        def run() -> Scored:
            if isinstance(candidates, Adapters) and not candidates.everywhere:
                return self.adapters.score(candidates, inputs, self.budget.tokens)
            plan = self._plan(inputs, len(candidates), candidates.prompt_length, self.budget.tokens)
            return self._run(plan, candidates)

        with self.evaluating():
            return self.budget.fit(run)

    @cached_property
    def adapters(self) -> AdapterEngine:
        path = self.path
        if not isinstance(path, StagedPath):
            path = PLAIN_PATHS[self.info.family](self.model, self.encoder.decoder_lead)
        return AdapterEngine(path, self.encoder)

    @torch.inference_mode()
    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        candidates = candidates.to(self.device, self.model.dtype)
        stops = self.encoder.stops(inputs.multiline)
        rows = self.encoder.encode(inputs, candidates.prompt_length, decoding.max_new_tokens)

        def run() -> list[list[Answer]]:
            answers = [[self.new_answer(row, decoding, candidates, k) for row in rows] for k in range(len(candidates))]
            if self.decodes(candidates):
                self._generate_together(candidates, rows, answers, stops)
            else:
                for number, of_the_row in enumerate(answers):
                    self.generate_plainly(candidates[number], rows, of_the_row, stops)
            return answers

        with self.evaluating(), self.precision_for(candidates), quietly():
            made = self.budget.fit(run)
        return [
            [self.encoder.generated(one.tokens, inputs, row.shortened) for one, row in zip(answers, rows, strict=True)]
            for answers in made
        ]

    def new_answer(self, row: Encoded, decoding: Decoding, candidates: Adaptation, number: int = 0) -> Answer:
        """It ends where the model's positions do, at the latest."""
        room = self.encoder.room_for_an_answer(row, candidates.prompt_length)
        most = min(self.encoder.most_new_tokens(decoding.max_new_tokens), room)
        return Answer(row.context, decoding._replace(max_new_tokens=most), number)

    def decodes(self, candidates: Adaptation) -> bool:
        """Whether their answers can come from a `Decoder`."""
        return isinstance(self.path, CausalPath) and not _acts_on_answers(candidates)

    def decoder(self, candidates: Adaptation, stops: list[int], shared: Ids = ()) -> Decoder:
        assert isinstance(self.path, CausalPath)
        return Decoder(self.path, candidates, self.acting, stops, self.budget, shared)

    def _generate_together(
        self, candidates: Adaptation, rows: list[Encoded], answers: list[list[Answer]], stops: list[int]
    ) -> None:
        decoder = self.decoder(candidates, stops, self.path.shared_tokens(rows))
        decoder.add_all(rows, answers)
        done = 0.0
        with track("Generating", len(candidates) * len(rows), is_minor=True) as update:
            while not decoder.is_idle:
                for answer in decoder.advance():
                    most = answer.decoding.max_new_tokens
                    done += (most - len(answer.tokens) + 1 if answer.is_over(stops) else 1) / most
                update(done, "")

    def generate_plainly(
        self, candidate: Adaptation, rows: list[Encoded], answers: list[Answer], stops: list[int]
    ) -> None:
        sizes = [candidate.prompt_length + len(one.context) + one.decoding.max_new_tokens for one in answers]
        budget = self.budget.tokens * _GENERATION_BUDGET_FACTOR
        for group in tracked("Generating", self.path.group(rows, sizes, budget, pads=self._ignores_padding)):
            # A causal model's rows are padded on the left, so at every step the answer's position is the last.
            last = (len(group), 1) if self.info.family == "causal" and _acts_on_answers(candidate) else None
            with self.acting(candidate, last) as prompts:
                batch = [answers[number] for number in group]
                generate_batch(self.model, self.encoder.decoder_lead, prompts[0], batch, stops)

    @cached_property
    def _ignores_padding(self) -> bool:
        if not self.path.equal_lengths_only:
            return True
        return ignores_padding(self.model, self.encoder.decoder_lead, self.path.no_prompt()[0])

    def _check_takes_soft_prompts(self) -> None:
        if not (self._has_taken_soft_prompts or isinstance(self.path, StagedPath)):
            check_takes_soft_prompts(self.path, self.info.family)
        self._has_taken_soft_prompts = True

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where adapters can go, an encoder's places first."""
        reads = find_places(self.model, self.model.get_encoder()) if self.info.family == "seq2seq" else {}
        return reads | self.adapters.places

    @contextmanager
    def acting(self, candidates: Adaptation, positions: tuple[int, int] | None = None) -> Iterator[Tensor]:
        """Puts adapters in force for the block. It yields soft prompts, which for adapters have no tokens."""
        if not isinstance(candidates, Adapters):
            if candidates.prompt_length:
                self._check_takes_soft_prompts()
            yield candidates.values
            return
        with hooked(fitting(self.places, candidates.basis), updating(candidates, positions)):
            yield self.path.no_prompt().expand(len(candidates), -1, -1)

    def forget(self) -> None:
        self._plan.cache_clear()
        if "adapters" in vars(self):
            self.adapters.forget()

    def _run(self, plan: _Plan, candidates: Adaptation) -> Scored:
        chunks = []
        go_alone = isinstance(candidates, Adapters) and not self.path.mixes_adapters
        for values in candidates.values.split(1 if go_alone else plan.prompts_at_once):
            with self.acting(candidates.with_values(values)) as prompts:
                begun = self.path.begin(prompts, plan.shared)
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
    def evaluating(self) -> Iterator[None]:
        """Dropout off, also in a model that its owner is training."""
        training = [module for module in self.model.modules() if module.training] if self.model.training else []
        for module in training:
            module.training = False
        try:
            products = nullcontext() if self._is_mapped else quick_products(self.device, self.model.dtype)
            with products, _WITHOUT_CUDNN if self.device.type == "cuda" else nullcontext():
                yield
        finally:
            for module in training:
                module.training = True
