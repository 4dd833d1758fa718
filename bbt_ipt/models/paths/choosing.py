"""Picks the fastest path that is known to be right for a model."""

from contextlib import nullcontext
from typing import Any

import torch

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Family
from bbt_ipt.models.encoding import Encoded, Ids
from bbt_ipt.models.paths.base import ScoringPath
from bbt_ipt.models.paths.causal import Gpt2Path, LlamaPath
from bbt_ipt.models.paths.masked import BertPath
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import PlainCausal, PlainMasked, PlainSeq2Seq, embed
from bbt_ipt.models.paths.seq2seq import BartPath, T5Path
from bbt_ipt.models.precision import InFloat32, quantization_of

PLAIN_PATHS: dict[Family, type[ScoringPath]] = {
    "seq2seq": PlainSeq2Seq,
    "masked": PlainMasked,
    "causal": PlainCausal,
}
_FAST_PATHS: dict[str, type[ScoringPath]] = {
    "T5ForConditionalGeneration": T5Path,
    "MT5ForConditionalGeneration": T5Path,
    "BartForConditionalGeneration": BartPath,
    "BertForMaskedLM": BertPath,
    "RobertaForMaskedLM": BertPath,
    "XLMRobertaForMaskedLM": BertPath,
    "GPT2LMHeadModel": Gpt2Path,
    "LlamaForCausalLM": LlamaPath,
    "MistralForCausalLM": LlamaPath,
    "Qwen2ForCausalLM": LlamaPath,
    "Qwen3ForCausalLM": LlamaPath,
}


def choose_path(model: Any, family: Family, decoder_lead: Ids) -> ScoringPath:
    plain = PLAIN_PATHS[family](model, decoder_lead)
    fast_type = _FAST_PATHS.get(type(model).__name__)
    if fast_type is None or _depends_on_length(model.config) or _is_mixed(model):
        _check_embeddings_stand_for_tokens(plain, family)
        return plain
    # Fast paths reach into layers, which a config option, an adapter or a new release can change.
    try:
        fast = fast_type(model, decoder_lead)
        quantized = quantization_of(model.config) is not None
        tolerance = 1.0 if quantized else 1e-3  # a quantized layer rounds in its own way
        with nullcontext() if quantized or model.dtype == torch.float32 else InFloat32():
            torch.testing.assert_close(_probe(fast), _probe(plain), atol=tolerance, rtol=tolerance / 10)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        log.warning("The fast path does not fit this model (%s); using the plain one.", first_line(error))
        return plain
    return fast


@torch.inference_mode()
def _check_embeddings_stand_for_tokens(path: ScoringPath, family: Family) -> None:
    """Everything here passes `inputs_embeds`. Some models look their tokens up again in each layer."""
    model, ids = path.model, id_tensor([5, 6, 7, 8], path.device)[None]
    decoder = {"decoder_input_ids": id_tensor(path.decoder_lead, path.device)[None]} if family == "seq2seq" else {}
    try:
        ours, stock = model(inputs_embeds=embed(model, ids), **decoder), model(input_ids=ids, **decoder)
        torch.testing.assert_close(ours.logits, stock.logits, atol=1e-5, rtol=1e-5, equal_nan=True)
        # A soft prompt is no token's embedding.
        model(inputs_embeds=embed(model, ids) + 0.1, **decoder)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise BbtIptError(
            f"{type(model).__name__} is not supported: it does not answer the same from embeddings as from tokens "
            f"({first_line(error)}). Use another model."
        ) from error


def _is_mixed(model: Any) -> bool:
    """Whether it lies on several devices, or keeps some layers in float32 as T5 does in float16."""
    return len({(own.device, own.dtype) for own in model.parameters() if own.is_floating_point()}) > 1


def _depends_on_length(config: Any) -> bool:
    """Options that only show on long inputs, where the short probe would miss them."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return bool(getattr(config, "sliding_window", None)) or rope in ("dynamic", "longrope")


@torch.inference_mode()
def _probe(path: ScoringPath) -> torch.Tensor:
    """Rows of two lengths, so that padding is tried too. They avoid special tokens, which magnify rounding."""
    first = min(1000, len(path.model.get_input_embeddings().weight) // 3)
    ids = tuple(range(first, first + 9))
    rows = [Encoded(context, (ids[4:5], ids[5:7]), 1, False) for context in (ids[:4], ids[3::-1] + ids[4:6])]
    begun = path.begin(embed(path.model, id_tensor(ids[7:], path.device))[None], id_tensor([], path.device))
    groups = path.group(rows, [1] * len(rows), len(rows))
    return torch.cat([path.score(begun, path.prepare([rows[n] for n in own], 2, 0, 2)).scores for own in groups], 1)
