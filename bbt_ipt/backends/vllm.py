"""An unmodified vLLM server. Each candidate is written as a LoRA, loaded under a new name, and unloaded again."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bbt_ipt.backends.text_server import Ids, TextServer
from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding, Generated
from bbt_ipt.models.peft_files import write_lora

FOLDER_VARIABLE = "BBT_IPT_LORA_DIR"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_SAMPLING = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""Else the server takes these from the checkpoint."""


def most_rank(rank: int) -> int:
    """The least --max-lora-rank that holds this rank."""
    return next((allowed for allowed in _RANKS if allowed >= rank), rank)


class Vllm(TextServer):
    product, key_variable = "vLLM", "VLLM_API_KEY"

    def _check(self) -> None:
        bases = [card for card in self._read("v1/models")["data"] if not card.get("parent")]
        wanted = self.info.name.rstrip("/").rpartition("/")[2]
        fitting = [card["id"] for card in bases if wanted.lower() in f"{card['id']} {card.get('root')}".lower()]
        if not fitting:
            raise self._refusal(
                f"holds no model called {wanted}. Start it with that one; --served-model-name names a copy of it."
            )
        self._base = fitting[0]

    def _complete(
        self, candidates: Adaptation, contexts: Sequence[Ids], decoding: Decoding, stops: list[int]
    ) -> list[list[Generated]]:
        request = _PLAIN_SAMPLING | {
            "prompt": list(map(list, contexts)),
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "seed": decoding.seed,
            "stop_token_ids": stops,
        }
        return [self._answers(one, request) for one in candidates.split(len(candidates))]

    def _answers(self, candidate: Adaptation, request: dict[str, object]) -> list[Generated]:
        for _ in range(2):  # a server that was started again has lost the LoRA
            with self._loaded(candidate) as name:
                reply = self._server.send("v1/completions", json=request | {"model": name})
            if reply.status_code != 404:
                break
        choices = sorted(self._content(reply)["choices"], key=lambda choice: choice["index"])
        return [
            Generated(one["text"].strip(), one["finish_reason"] == "length", self._encoder.plain(one["text"]))
            for one in choices
        ]

    @contextmanager
    def _loaded(self, candidate: Adaptation) -> Iterator[str]:
        if candidate.changes_nothing:
            yield self._base
            return
        assert isinstance(candidate, Adapters)
        # The server's cache of prefixes is keyed by this name.
        name, rank = f"bbt-ipt-{uuid.uuid4().hex}", candidate.basis.core_shape[1]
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
