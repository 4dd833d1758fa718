"""Picks the fastest path that is known to be right for a model."""

from contextlib import nullcontext, suppress
from typing import Any

import torch

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Family
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.base import ScoringPath
from bbt_ipt.models.paths.masked import BertPath
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import PlainCausal, PlainMasked, PlainSeq2Seq, embed
from bbt_ipt.models.paths.seq2seq import BartPath, T5Path
from bbt_ipt.models.paths.stock import StockLayersPath
from bbt_ipt.models.paths.unrolled import Gpt2Path, LlamaPath
from bbt_ipt.models.precision import InFloat32, quantization_of
from bbt_ipt.models.tokenizing import Ids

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


_PROBE_ERRORS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
_KNOWN_LAYERS = {"full_attention", "sliding_attention"}


def choose_path(model: Any, family: Family, decoder_lead: Ids) -> ScoringPath:
    """Fast paths reach into layers, which a config option, an adapter or a new release can change. So each is tried."""
    plain = PLAIN_PATHS[family](model, decoder_lead)
    config = model.config.get_text_config(decoder=True)
    if _is_mixed(model) or _rotates_by_length(config):
        return plain
    own_type = None if getattr(config, "sliding_window", None) else _FAST_PATHS.get(type(model).__name__)
    if own_type:
        try:
            return _checked(own_type(model, decoder_lead), plain, prompt_length=2)
        except _PROBE_ERRORS as error:
            log.warning("The fast path does not fit this model (%s); using a slower one.", first_line(error))
    if family == "causal" and set(getattr(config, "layer_types", None) or ()) <= _KNOWN_LAYERS:
        with suppress(BbtIptError, *_PROBE_ERRORS):
            return _checked(StockLayersPath(model, decoder_lead), plain, prompt_length=0)
    return plain


def _checked(fast: ScoringPath, plain: ScoringPath, prompt_length: int) -> ScoringPath:
    quantized = quantization_of(fast.model.config) is not None
    tolerance = 1.0 if quantized else 1e-3  # a quantized layer rounds in its own way
    with nullcontext() if quantized or fast.model.dtype == torch.float32 else InFloat32():
        ours, stock = (_probe(path, prompt_length) for path in (fast, plain))
    torch.testing.assert_close(ours, stock, atol=tolerance, rtol=tolerance / 10)
    return fast


@torch.inference_mode()
def check_takes_soft_prompts(path: ScoringPath, family: Family) -> None:
    """A soft prompt goes in as `inputs_embeds`. Some models look their tokens up again in each layer."""
    model = path.model
    ids = id_tensor([5, 6, 7, 8], path.device)[None]
    decoder = {"decoder_input_ids": id_tensor(path.decoder_lead, path.device)[None]} if family == "seq2seq" else {}
    try:
        ours = model(inputs_embeds=embed(model, ids), **decoder)
        stock = model(input_ids=ids, **decoder)
        torch.testing.assert_close(ours.logits, stock.logits, atol=1e-5, rtol=1e-5, equal_nan=True)
        # A soft prompt is no token's embedding.
        model(inputs_embeds=embed(model, ids) + 0.1, **decoder)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise BbtIptError(
            f"{type(model).__name__} takes no soft prompt: it does not answer the same from embeddings as from tokens "
            f"({first_line(error)}). Leave out --tune prompt."
        ) from error


def _is_mixed(model: Any) -> bool:
    """Whether it lies on several devices, or keeps some layers in float32 as T5 does in float16."""
    return len({(weight.device, weight.dtype) for weight in model.parameters() if weight.is_floating_point()}) > 1


def _rotates_by_length(config: Any) -> bool:
    """That only shows on long inputs, where the short probe would miss it."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return rope in ("dynamic", "longrope")


@torch.inference_mode()
def _probe(path: ScoringPath, prompt_length: int) -> torch.Tensor:
    """Rows of two lengths, so that padding is tried too. They avoid special tokens, which magnify rounding."""
    first = min(1000, len(path.model.get_input_embeddings().weight) // 3)
    ids = tuple(range(first, first + 9))
    rows = [Encoded(context, (ids[4:5], ids[5:7]), 1, False) for context in (ids[:4], ids[3::-1] + ids[4:6])]
    begun = path.begin(
        embed(path.model, id_tensor(ids[7:][:prompt_length], path.device))[None], id_tensor([], path.device)
    )
    groups = path.group(rows, [1] * len(rows), len(rows))
    return torch.cat(
        [path.score(begun, path.prepare([rows[n] for n in group], prompt_length, 0, 2)).scores for group in groups], 1
    )
