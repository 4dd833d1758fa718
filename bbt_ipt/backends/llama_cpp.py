"""An unmodified llama-server. It holds one LoRA for each number of z, and every request carries z as their scales."""

import math
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from bbt_ipt.backends.gguf_tags import LIKELIEST, Tag, probes
from bbt_ipt.backends.text_server import Ids, TextServer
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding

_REQUESTS_PER_SLOT = 2
"""So that a slot never waits for us."""
_ROUNDING = 1e-4
_NOT_UTF_8 = "Failed to parse input at pos 0: "
"""The server takes an answer with a broken character for an error, and quotes it after these words."""
_ENOUGH_CONTEXT = "Start it with a larger -c, which its slots share, or lower --max-tokens or --max-new-tokens."


class LlamaCpp(TextServer):
    product = "llama.cpp"
    key_variable = "LLAMA_API_KEY"

    def _check(self) -> None:
        self._slots, self._tags = int(self._read("props").get("total_slots", 1)), self._held()
        subspace = self._expected.subspace
        run = self._expected.run
        self._of_run = next((n for n, tag in enumerate(self._tags) if tag and tag.of == run), None)
        self._basis = [n for n, tag in enumerate(self._tags) if tag and subspace and tag.of == subspace.checksum]
        held = [tag for number in self._basis if (tag := self._tags[number])]
        if subspace and [tag.number for tag in held] != list(range(subspace.dim)):
            self._basis = []
        (described,) = self._read("v1/models")["data"]
        if described["meta"]["n_embd"] != self.info.hidden_size:
            raise self._other_model()
        number = self._of_run if self._of_run is not None else next(iter(self._basis), None)
        if number is not None:
            self._try(number)
        elif self._expected.is_tuned:
            raise self._lacking()

    def _held(self) -> list[Tag | None]:
        return [Tag.read(lora.get("task_name", "")) for lora in self._read("lora-adapters")]

    def _try(self, number: int) -> None:
        contexts = [row.context for row in self._encoder.encode(probes(self.info.chat_frame), 0)]
        scales = np.zeros(len(self._tags))
        untuned = [self._first_tokens(context, scales) for context in contexts]
        tag = self._tags[number]
        if tag and not tag.fits(list(untuned)):
            raise self._other_model()
        scales[number] = 1
        if self._first_tokens(contexts[0], scales) == untuned[0] and self._of_run is None:
            raise self._refusal("ignores the scales of its LoRAs. Start a newer llama-server.")

    def _first_tokens(self, context: Ids, scales: np.ndarray) -> dict[int, float]:
        whole = [[self._encoder.plain("a")[0], 1e4]]  # the odds are told as they were before this
        reply = self._ask(context, scales, n_predict=1, temperature=0, n_probs=4 * LIKELIEST, logit_bias=whole)
        first = next(iter(reply.get("completion_probabilities", ())), {"top_logprobs": ()})
        return {token["id"]: math.exp(token["logprob"]) for token in first["top_logprobs"]}

    def _other_model(self) -> BbtIptError:
        return self._refusal(f"holds another model than {self.info.name}. Start it with -m and that model's GGUF file.")

    def _lacking(self) -> BbtIptError:
        subspace = self._expected.subspace
        if self._expected.run or not subspace:
            return self._refusal(
                "does not hold this run's LoRA. Write it with `bbt-ipt export RUN --format gguf --out tuned.gguf`, "
                "and start llama-server with --lora tuned.gguf."
            )
        return self._refusal(
            f"does not hold the {subspace.dim} LoRAs of this subspace in their order. `bbt-ipt export "
            f"{shlex.quote(subspace.name)} --format gguf --out basis` writes them, and prints the command to start it."
        )

    def _scales(self, candidate: Adaptation) -> np.ndarray:
        scales = np.zeros(len(self._tags))
        if candidate.changes_nothing:
            return scales
        if self._of_run is not None:
            scales[self._of_run] = 1
            return scales
        if not (self._basis and isinstance(candidate, Adapters) and candidate.values.numel() == self._gates.shape[1]):
            raise self._lacking()
        z = candidate.values.flatten().double().numpy() @ self._inverse
        scales[self._basis] = np.where(abs(z) < _ROUNDING, 0, z)  # the server skips a LoRA whose scale is 0
        return scales

    @cached_property
    def _gates(self) -> np.ndarray:
        assert self._expected.subspace
        return self._expected.subspace.weights["gates"].flatten(1).double().cpu().numpy()

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.pinv(self._gates)

    def _ask(self, context: Ids, scales: np.ndarray, **more: object) -> Any:
        # A scale that is left out, or a prompt that is cached, can be another request's.
        loras = [{"id": number, "scale": scale} for number, scale in enumerate(scales.tolist())]
        fixed = {"cache_prompt": False, "samplers": ["temperature"], "mirostat": 0, "dynatemp_range": 0}
        reply = self._server.send("completion", json={"prompt": list(context), "lora": loras, **fixed, **more})
        if reply.status_code == 500 and _NOT_UTF_8 in reply.text:
            text = reply.json()["error"]["message"].partition(_NOT_UTF_8)[2]
            return {"tokens": list(self._encoder.plain(text)), "stop_type": "limit", "truncated": False}
        return self._content(reply)

    def _complete(
        self, candidates: Adaptation, contexts: Sequence[Ids], decoding: Decoding, stops: list[int]
    ) -> list[list[Ids]]:
        decode = self._encoder.tokenizer.decode

        def answer(scales: np.ndarray, context: Ids) -> Ids:
            reply = self._ask(
                context,
                scales,
                n_predict=decoding.max_new_tokens,
                temperature=decoding.temperature,
                seed=int(files.digest([decoding.seed, context])[:7], 16),
                stop=[decode([token]) for token in stops],
                return_tokens=True,
                response_fields=["tokens", "stop_type", "truncated"],
            )
            if reply["truncated"]:
                raise self._refusal(f"ran out of context in an answer. {_ENOUGH_CONTEXT}")
            tokens = list(map(int, reply["tokens"]))
            ending = next((place for place, token in enumerate(tokens) if token in stops), None)
            if ending is not None:
                return tokens[: ending + 1]
            return [*tokens, stops[0]] if reply["stop_type"] in ("eos", "word") else tokens

        every = [self._scales(one) for one in candidates.to("cpu").split(len(candidates))]
        pool = ThreadPoolExecutor(_REQUESTS_PER_SLOT * self._slots)
        try:  # one candidate after another, since only requests with the same scales share a batch
            asked = [[pool.submit(answer, scales, context) for context in contexts] for scales in every]
            answers = [[one.result() for one in row] for row in asked]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if self._held() != self._tags:
            raise self._refusal("was started again with other LoRAs. Start it as before, and add --resume.")
        return answers

    def _advice(self, cause: str) -> str:
        return _ENOUGH_CONTEXT if "context" in cause.lower() else super()._advice(cause)
