"""What was tuned, as PEFT's two files."""

from pathlib import Path
from typing import Any

from torch import Tensor

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Factors
from bbt_ipt.core.records import ModelInfo

# With task_type null, PEFT would load a prompt and silently not use it.
TASK_TYPES = {"seq2seq": "SEQ_2_SEQ_LM", "causal": "CAUSAL_LM", "masked": "FEATURE_EXTRACTION"}


def write_prompt(folder: Path, prompt: Tensor, model: ModelInfo) -> None:
    import peft

    sizes = {"num_virtual_tokens": len(prompt), "token_dim": prompt.shape[1], "num_transformer_submodules": 1}
    _write(folder, peft.PromptTuningConfig(**sizes, **_about(model)), {"prompt_embeddings": prompt})


def write_lora(folder: Path, factors: Factors, model: ModelInfo, **more: Any) -> None:
    import peft

    weights = {
        f"base_model.model.{name}.lora_{side}.weight": matrix
        for name, pair in factors.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    rank = len(next(iter(factors.values()))[0])
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(factors), **more, **_about(model))
    config.target_modules = sorted(factors)  # as a set, its order would change from run to run
    _write(folder, config, weights)


def _about(model: ModelInfo) -> dict[str, Any]:
    return {
        "base_model_name_or_path": model.name,
        "revision": model.revision,
        "task_type": TASK_TYPES[model.family],
        "inference_mode": True,
    }


def _write(folder: Path, config: Any, weights: dict[str, Tensor]) -> None:
    config.save_pretrained(folder)
    arrays = {name: weight.detach().float().cpu().contiguous().numpy() for name, weight in weights.items()}
    files.write_arrays(folder / "adapter_model.safetensors", arrays)
