"""What was tuned, as PEFT's two files."""

from typing import Any

from bbt_ipt.core import files, templates
from bbt_ipt.core.adaptation import Adaptation, Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Framing
from bbt_ipt.models.encoding import TextEncoder

# With task_type null, PEFT would load a prompt and silently not use it.
TASK_TYPES = {"seq2seq": "SEQ_2_SEQ_LM", "causal": "CAUSAL_LM", "masked": "FEATURE_EXTRACTION"}


def peft_adapter(tuned: Adaptation, encoder: TextEncoder, framing: Framing) -> tuple[dict[str, Any], files.Arrays]:
    """Its configuration and its weights."""
    config, weights = _lora(tuned, encoder, framing) if isinstance(tuned, Adapters) else _prompt(tuned)
    return config | {"task_type": TASK_TYPES[encoder.family], "inference_mode": True}, weights


def _prompt(tuned: Adaptation) -> tuple[dict[str, Any], files.Arrays]:
    prompt = tuned.arrays()["prompts"][0]
    sizes = {"num_virtual_tokens": len(prompt), "token_dim": prompt.shape[1], "num_transformer_submodules": 1}
    return {"peft_type": "PROMPT_TUNING", **sizes}, {"prompt_embeddings": prompt}


def _lora(tuned: Adapters, encoder: TextEncoder, framing: Framing) -> tuple[dict[str, Any], files.Arrays]:
    tuned, weights = tuned.to("cpu"), {}
    for name, core in zip(tuned.basis.places, tuned.values[0], strict=True):
        weights[f"base_model.model.{name}.lora_A.weight"] = (core @ tuned.basis.down[name]).numpy()
        weights[f"base_model.model.{name}.lora_B.weight"] = tuned.basis.up[name].numpy()
    rank = tuned.basis.core_shape[1]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": tuned.basis.places}
    if encoder.family == "causal":
        closing = (
            encoder.plain(encoder.pieces(framing.template)[-1][0].removesuffix(" "))
            + encoder.ends(framing.chat_frame)[1]
        )
        if not closing:
            raise BbtIptError(
                "An activated LoRA starts at the template's closing words, and this run's has none. "
                f"Tune with a --template such as '{templates.TEXT}\\nAnswer:'."
            )
        config["alora_invocation_tokens"] = [closing[-1]]
    return config, weights
