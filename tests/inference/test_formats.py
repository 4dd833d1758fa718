"""Every method, family and format: the export is loaded as its card says, and answers as the run does."""

import json
import re
from pathlib import Path

import peft
import pytest
import tiny
import transformers

import bbt_ipt

TEXTS = ["the trip 3 was fine", "good", "the meal was very red"]
METHODS = {
    "surrogate": dict(budget=10),
    "adam": dict(budget=4),
    "bbt": dict(budget=6, prompt_length=2, dim=3, subspace="random", population=4),
    "prompt-tuning": dict(steps=6, prompt_length=2, learning_rate=0.1),
    "lora": dict(steps=10, learning_rate=0.02),
    "mezo": dict(steps=3, learning_rate=0.01),
    "fine-tuning": dict(steps=6, learning_rate=0.01),
}


def tuned_by(method, model, **more):
    options = dict(model=model, shots=8, max_new_tokens=5, **METHODS[method], **more)
    if method in ("surrogate", "adam"):
        return bbt_ipt.tune(tiny.rewrites(), optimizer=method, **options)
    return bbt_ipt.baseline(tiny.rewrites(), method=method, **options)


def as_the_card_says(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(re.search(r"```py\n(.*?)```", Path("README.md").read_text(), re.S)[1], snippet := {})
    return list(map(snippet["generate"], TEXTS))


@pytest.mark.parametrize("name", ["flan", "gpt2", "talker"])
@pytest.mark.parametrize("method", METHODS)
def test_each_format_holds_the_run_or_names_one_that_does(method, name, model_folder, talker, monkeypatch):
    tuned = tuned_by(method, talker if name == "talker" else model_folder(name), system="be brief")
    is_prompt, is_whole = method in ("bbt", "prompt-tuning"), method == "fine-tuning"
    holds = {"peft": not is_whole, "merged": not is_prompt, "gguf": not (is_prompt or is_whole or name == "flan")}
    for form in holds:
        if not holds[form]:
            with pytest.raises(bbt_ipt.BbtIptError) as refusal:
                tuned.export(form, format=form)
            assert holds[re.search(r'format="(\w+)"', str(refusal.value))[1]]
            assert not Path(form).exists()
        elif tuned.export(form, format=form).is_dir() and not (is_prompt and name != "talker"):
            assert as_the_card_says(form, monkeypatch) == tuned.predict(TEXTS)
    if holds["peft"]:
        assert bbt_ipt.load("peft").predict(TEXTS) == tuned.predict(TEXTS)


def test_transformers_alone_loads_a_causal_export_and_it_acts(rewarded):
    bbt_ipt.export(rewarded, "adapter")
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": TEXTS[0]}]
    words = transformers.AutoTokenizer.from_pretrained("adapter")
    ids = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    made = transformers.AutoModelForCausalLM.from_pretrained("adapter").generate(**ids, max_new_tokens=4)
    answer = words.decode(made[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)
    assert answer.strip() == "green"


def test_a_quantized_runs_card_loads_it_quantized(talker, monkeypatch):
    tuned = tuned_by("surrogate", talker, quantize="int8", dtype="float32")
    assert as_the_card_says(tuned.export("adapter"), monkeypatch) == tuned.predict(TEXTS)
    with pytest.raises(bbt_ipt.BbtIptError, match="quantized"):
        tuned.export("merged", format="merged")


def test_a_run_that_needs_its_readout_is_refused(run, cli):
    for form in ("merged", "gguf"):
        cli("export", run, "--format", form, "--out", form, fails="Use --format peft")


def test_an_export_that_acts_otherwise_is_not_written(rewarded, monkeypatch):
    monkeypatch.setattr("bbt_ipt.inference.exporting.as_merged.add_to_weights", lambda model, factors: None)
    with pytest.raises(bbt_ipt.BbtIptError, match="answers otherwise"):
        bbt_ipt.export(rewarded, "merged", format="merged")
    assert not list(Path().iterdir())


def test_no_path_but_the_models_and_no_text_leaves(styles, talker, tmp_path):
    Path("checks.py").write_text("def short(completions):\n    return [-len(text) for text in completions]\n")
    data = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.prompts())
    options = dict(reward=f"{tmp_path}/checks.py:short", budget=40, max_new_tokens=4)
    bbt_ipt.tune(data, subspace=styles, out="first", **options)
    bbt_ipt.tune(data, init=tmp_path / "first", **options).export("adapter")
    published = b"".join(path.read_bytes() for path in Path("adapter").iterdir()).replace(talker.encode(), b"")
    assert str(tmp_path.parent).encode() not in published
    assert not any(row["prompt"].encode() in published for row in tiny.prompts())
    assert json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"] == talker


def test_a_model_with_an_adapter_of_its_own_is_told_to_merge(task):
    model, words = tiny.build("flan")
    carrying = peft.get_peft_model(model, peft.LoraConfig(r=2))
    carrying.save_pretrained("lora")
    for given in ({"model": carrying, "tokenizer": words}, {"model": "lora"}):
        with pytest.raises(bbt_ipt.BbtIptError, match="merge_and_unload"):
            bbt_ipt.tune(task, **given)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("mamba", dict(hidden_size=16, num_hidden_layers=2, state_size=4)), ("opt", tiny.ARCHITECTURES["opt"][2])],
)
def test_an_odd_architecture_gets_an_export_that_works(kind, sizes, monkeypatch):
    words = tiny.tokenizer("$A")
    for part in (tiny._seeded(kind, kind, "causal", words, sizes), words):
        part.save_pretrained("model")
    tuned = tuned_by("surrogate", str(Path("model").resolve()))
    try:
        folder = tuned.export("adapter")
    except bbt_ipt.BbtIptError as refusal:
        assert not Path("adapter").exists()
        folder = tuned.export("other", format=re.search(r'format="(\w+)"', str(refusal))[1])
    assert as_the_card_says(folder, monkeypatch) == tuned.predict(TEXTS)
