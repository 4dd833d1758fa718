"""Which model this is, how a chat model is spoken to, and what can't be loaded."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
import tiny
import torch
import transformers
from helpers import inputs_for, random_prompts

import bbt_ipt
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.models import loading
from bbt_ipt.models.loading import load_model, wrap_model


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_is_the_same_in_any_precision(name, dtype):
    model, tokenizer = tiny.build(name)
    full = wrap_model(model, tokenizer).info
    assert wrap_model(model.to(dtype), tokenizer).info.same_weights(full)


def test_a_merged_adapter_is_another_model(run, model, cli):
    merged, tokenizer = tiny.build("flan")
    for name, weight in merged.named_parameters():
        if name.endswith("q.weight"):
            weight.data += 0.1 * torch.outer(weight[:, 0].flip(0), weight[0].flip(0))
    for part in (merged, tokenizer):
        part.save_pretrained("merged")
    cli("predict", run, "--model", "merged", stdin="a\n", fails="are not those")
    cli("export", run, "--model", "merged", "--out", "adapter", fails="are not those")
    assert not Path("adapter").exists()


def test_a_repository_without_safetensors_is_refused_before_transformers_can_ask_for_them(model, monkeypatch):
    shutil.copytree(model, "pickled")
    Path("pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    for load in (load_model, lambda name: loading.load_weights("AutoModel", name)):
        with pytest.raises(BbtIptError, match="no safetensors weights"):
            load("pickled")


def test_a_folder_without_a_tokenizer(model):
    shutil.copytree(model, "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(BbtIptError, match="no tokenizer files"):
        load_model("bare")
    Path("bare/spiece.model").write_bytes(b"\x0a\x02no")
    with pytest.raises(BbtIptError, match="pip install sentencepiece"):
        load_model("bare")


def test_a_quantized_checkpoint_without_its_library(model):
    config = Path(shutil.copytree(model, "small"), "config.json")
    quantized = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantized))
    with pytest.raises(BbtIptError, match="Install the library"):
        load_model("small")


class GatedRepoError(OSError):
    pass


@pytest.mark.parametrize(
    ("cause", "fix"), [(httpx.ReadError("cut"), "network"), (GatedRepoError("401"), "hf auth login")]
)
def test_a_dropped_download_and_a_gate_name_their_fix(cause, fix, monkeypatch):
    def fail(*arguments, **keywords):
        raise RuntimeError("no luck") from cause

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    for load in (load_model, bbt_ipt.load):
        with pytest.raises(BbtIptError, match=fix):
            load("owner/name")


TURNS = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"


def chatting(template):
    model, tokenizer = tiny.build("llama-chat")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>", "<end>"]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight.data[-2:] = 0.1
    tokenizer.chat_template = template
    return {"model": model, "tokenizer": tokenizer}


def test_thinking_is_off_and_the_date_stands_still(task):
    thought = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    stock = chatting("{{ strftime_now('%Y') }}" + TURNS + OPENING + thought)
    framing = bbt_ipt.baseline(task, method="zero-shot", shots=1, **stock).record["framing"]
    assert list(framing["chat_frame"]) == ["2024<turn>user: ", "<end>\n<turn>assistant:<think></think>"]


def test_a_run_keeps_its_wording_when_the_chat_template_changes(task):
    stock = chatting(TURNS + OPENING)
    expected = bbt_ipt.baseline(task, method="zero-shot", shots=1, out="run", **stock).predict_proba(["good"])
    stock["tokenizer"].chat_template = "Be brief. " + TURNS + OPENING
    assert (bbt_ipt.load("run", **stock).predict_proba(["good"]) == expected).all()


def test_an_answer_ends_where_the_turn_does():
    model = wrap_model(**chatting(TURNS + OPENING))
    (row, *_) = model.encoder.encode(inputs_for(model, "reference"), 0)
    assert row.answers[0][-1] == model.encoder.tokenizer.convert_tokens_to_ids("<end>")


def gemma(kind, **more):
    tokenizer = tiny.tokenizer("$A", chat=True)
    text = tiny.LLAMA | dict(vocab_size=len(tokenizer), pad_token_id=1, **more)
    vision = dict(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16, patch_size=8
    )
    settings = text if kind.endswith("text") else dict(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    ).eval(), tokenizer


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gemma3n_text", dict(num_kv_shared_layers=0, vocab_size_per_layer_input=400, hidden_size_per_layer_input=4)),
        ("gemma4_text", dict(vocab_size_per_layer_input=400, hidden_size_per_layer_input=4, global_head_dim=8)),
    ],
)
def test_a_model_that_looks_its_tokens_up_again_takes_no_soft_prompt(kind, more):
    model, tokenizer = gemma(kind, **more)
    for weight in model.parameters():
        weight.data.normal_(std=0.3)  # some begin as zeros, which would hide the lookup
    frozen = wrap_model(model, tokenizer)
    with pytest.raises(BbtIptError, match="takes no soft prompt"):
        frozen.log_probs(random_prompts(frozen), inputs_for(frozen, "one token"))


@pytest.mark.parametrize("tune", ["prompt", "adapter"])
def test_a_multimodal_model_is_tuned_as_its_language_model(task, tune):
    model, tokenizer = gemma("gemma3")
    record = bbt_ipt.tune(
        task, model=model, tokenizer=tokenizer, tune=tune, subspace="random", dim=2, budget=16, shots=2
    ).record
    assert record["train_loss"] < record["history"][0]["train_loss"]
