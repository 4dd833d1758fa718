"""An unmodified vLLM server. Each candidate is written as a LoRA, loaded under a new name, and unloaded again."""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bbt_ipt.backends.text_server import Ids, TextServer
from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding
from bbt_ipt.models.peft_files import write_lora

FOLDER_VARIABLE = "BBT_IPT_LORA_DIR"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_SAMPLING = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""Else the server takes these from the checkpoint."""
_PROBED_PROMPTS = 2
_PROBED_TOKENS = 8
_OVERDOSES = (30, -30, 1000)


def _last_name(name: str | None) -> str:
    """Of a hub id, a folder, or a snapshot in the hub's cache."""
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/", name or "")
    return (cached[1] if cached else Path(name or "").name).lower()


def most_rank(rank: int) -> int:
    """The least --max-lora-rank that holds this rank."""
    return next((allowed for allowed in _RANKS if allowed >= rank), rank)


class Vllm(TextServer):
    product = "vLLM"
    key_variable = "VLLM_API_KEY"

    def _check(self) -> None:
        bases = [card for card in self._read("v1/models")["data"] if not card.get("parent")]
        wanted = self.info.name.rstrip("/").rpartition("/")[2]
        fitting = [card["id"] for card in bases if wanted.lower() in map(_last_name, (card["id"], card.get("root")))]
        if not fitting:
            raise self._refusal(
                f"holds no model called {wanted}. Start it with that one; --served-model-name names a copy of it."
            )
        self._base = fitting[0]
        self._applies_loras = False

    def _complete(
        self, candidates: Adaptation, contexts: Sequence[Ids], decoding: Decoding, stops: list[int]
    ) -> list[list[Ids]]:
        request = _PLAIN_SAMPLING | {
            "prompt": list(map(list, contexts)),
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "seed": decoding.seed,
            "stop_token_ids": stops,
        }
        if not (self._applies_loras or candidates.changes_nothing):
            self._check_applies(
                next(one for one in candidates.split(len(candidates)) if not one.changes_nothing), request
            )
        return [self._answers(one, request) for one in candidates.split(len(candidates))]

    def _check_applies(self, candidate: Adaptation, request: dict[str, Any]) -> None:
        """A LoRA many times too strong must garble some answer. Else a search would blame the reward."""
        brief = request | {
            "prompt": request["prompt"][:_PROBED_PROMPTS],
            "max_tokens": _PROBED_TOKENS,
            "temperature": 0,
        }
        untuned = self._answers(candidate.untouched(), brief)
        overdosed = (candidate.with_values(dose * candidate.values) for dose in _OVERDOSES)
        if all(self._answers(one, brief) == untuned for one in overdosed):
            raise self._refusal(
                "loads LoRAs, but answers as if it had none. Check that it supports them for this model."
            )
        self._applies_loras = True

    def _answers(self, candidate: Adaptation, request: dict[str, Any]) -> list[Ids]:
        for _ in range(2):  # a server that was started again has lost the LoRA
            with self._loaded(candidate) as name:
                reply = self._server.send("v1/completions", json=request | {"model": name})
            if reply.status_code != 404:
                break
        choices = sorted(self._content(reply)["choices"], key=lambda choice: choice["index"])
        if len(choices) != len(request["prompt"]):
            raise ValueError(f"{len(choices)} answers to {len(request['prompt'])} prompts")
        return [self._tokens_of(choice, request["stop_token_ids"]) for choice in choices]

    def _tokens_of(self, choice: dict[str, Any], stops: list[int]) -> Ids:
        if choice["finish_reason"] not in ("stop", "length"):
            raise self._refusal(f"gave up on an answer ({str(choice['finish_reason'])[:40]}). {super()._advice('')}")
        if not isinstance(choice["text"], str):
            raise TypeError("an answer has no text")
        tokens = self._encoder.plain(choice["text"])
        return tokens if choice["finish_reason"] == "length" else (*tokens, stops[0])

    @contextmanager
    def _loaded(self, candidate: Adaptation) -> Iterator[str]:
        if candidate.changes_nothing:
            yield self._base
            return
        assert isinstance(candidate, Adapters)
        # The server's cache of prefixes is keyed by this name.
        name = f"bbt-ipt-{uuid.uuid4().hex}"
        rank = candidate.basis.core_shape[1]
        with TemporaryDirectory(prefix="bbt-ipt-", dir=os.environ.get(FOLDER_VARIABLE)) as made:
            write_lora(folder := Path(made).resolve(), candidate.to("cpu").factors(), self.info)
            for path in (folder, *folder.iterdir()):  # the server may be another user's
                path.chmod(0o755)
            try:
                reply = self._server.send("v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})
                if not reply.is_success and "already been loaded" not in reply.text:
                    raise self._refusal(
                        f"did not load a LoRA (status {reply.status_code}). Start it with "
                        f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and --max-lora-rank {most_rank(rank)}; "
                        f"and name a folder that it can read in {FOLDER_VARIABLE}."
                    )
                yield name
            finally:
                with suppress(BbtIptError):  # a server that is gone holds nothing
                    self._server.send("v1/unload_lora_adapter", once=True, json={"lora_name": name})

    def _advice(self, cause: str) -> str:
        if "length" in cause:
            return "Start it with a larger --max-model-len, or lower --max-tokens or --max-new-tokens."
        return super()._advice(cause)
