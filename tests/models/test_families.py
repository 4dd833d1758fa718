"""One battery for every family: each learns a format, generates in batches, and exports a LoRA that acts."""

from pathlib import Path

import families
import gguf
import peft
import pytest
import torch
from families import ANSWER, NEW, chats, said

import bbt_ipt

SMALL = dict(budget=4, max_new_tokens=30)


@pytest.mark.parametrize("family", [*families.FAMILIES, *families.WITH_VISION])
def test_it_learns_a_format_in_batches_and_its_exports_act(family):
    folder = families.save(family, Path("model"), dtype=torch.bfloat16)
    tuned = bbt_ipt.tune(chats(), model=folder, **SMALL)
    assert tuned.predict(NEW).count(ANSWER) >= len(NEW) - 1

    passes = []

    def count(module, given):
        passes.append(isinstance(module, torch.nn.Linear) and module.out_features > 256)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        tuned.predict([text + " very" * n for n, text in enumerate(families.KNOWN[:12])])
    assert sum(passes) <= 6 * SMALL["max_new_tokens"]

    loaded = peft.PeftModel.from_pretrained(families.as_users_load_it(folder), tuned.export("adapter"))
    assert [families.reply(loaded, folder, said(text)) for text in NEW[:2]] == tuned.predict(NEW[:2])
    tensors = gguf.GGUFReader(tuned.export("tuned.gguf", format="gguf")).tensors
    assert {tensor.name.split(".")[1] for tensor in tensors} == set("0123")


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_merged_export_is_the_checkpoints_class_and_keeps_its_sentencepiece_model(family):
    folder = families.save(family, Path("model"), dtype=torch.bfloat16)
    Path(folder, "tokenizer.model").write_bytes(b"stands for one")
    tuned = bbt_ipt.tune(chats(), model=folder, **SMALL)
    merged = families.as_users_load_it(tuned.export("merged", format="merged"))
    assert type(merged) is type(families.as_users_load_it(folder))
    assert families.reply(merged, "merged", said(NEW[0])) == tuned.predict(NEW[:1])[0]
    assert Path("merged/tokenizer.model").read_bytes() == b"stands for one"


def test_outputs_that_are_not_finite_are_refused_with_the_precision():
    model = families.as_users_load_it(families.save("llama", Path("model"))).half()
    model.model.norm.weight.data[0] = torch.inf
    with pytest.raises(bbt_ipt.BbtIptError, match="not finite"):
        bbt_ipt.baseline(chats(), method="zero-shot", model=model, **{"max_new_tokens": 2})
