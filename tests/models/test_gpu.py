"""Every method under CUDA's rules of placement, on one pretend GPU and on two. It says nothing of kernels."""

from pathlib import Path

import accelerate
import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import inputs_for, random_adapters, random_loras
from pretend_gpu import PretendGpus

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.measuring import FromErrors
from bbt_ipt.core.records import Decoding
from bbt_ipt.core.settings import Loading
from bbt_ipt.models.loading import load_model, wrap_model
from bbt_ipt.tuning.methods.lora import Lora
from bbt_ipt.tuning.methods.trainers import confined

SEARCHES = {
    "surrogate": dict(budget=12, dim=3),
    "cma": dict(budget=8, dim=3, tune="prompt", prompt_length=2, subspace="random", population=4),
    "adam": dict(budget=4, dim=3),
}
BASELINES = {
    "readout": {},
    "in-context": {},
    "bbt": dict(budget=6, dim=3, prompt_length=2, population=4),
    "prompt-tuning": dict(steps=1, prompt_length=2, learning_rate=0.1),
    **{name: dict(steps=1, learning_rate=0.01) for name in ("lora", "mezo", "fine-tuning")},
}


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (2**34, 2**35))
    with PretendGpus() as mode:
        yield mode


def on_gpus(model, count):
    """On two, each stack is cut in the middle."""
    if count == 1:
        return model.to("cuda")
    model.to("cuda")
    for stack in (module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        if len({type(block) for block in stack}) == 1:
            for number, block in enumerate(stack):
                device = torch.device("cuda", number % 2)
                accelerate.hooks.add_hook_to_module(block.to(device), accelerate.hooks.AlignDevicesHook(device))
    last_norms = (m for name, m in model.named_modules() if name.endswith(("coder.final_layer_norm", "model.norm")))
    for module, number in (*((norm, 1) for norm in last_norms), (model.get_output_embeddings(), 0)):
        device = torch.device("cuda", number)
        accelerate.hooks.add_hook_to_module(module.to(device), accelerate.hooks.AlignDevicesHook(device))
    return model


def test_the_pretence_refuses_what_cuda_would(gpus):
    ours, other = torch.ones(2, device="cuda"), torch.ones(2).to("cuda:1")
    for wrong in (lambda: ours + torch.ones(2), lambda: ours + other, ours.numpy, lambda: torch.ones(2)[ours.long()]):
        with pytest.raises((RuntimeError, TypeError)):
            wrong()
    assert ((ours + other.to(ours)).tolist(), gpus.counts) == ([2, 2], {"copies": 2, "reads": 1})


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("method", SEARCHES | BASELINES)
def test_every_method_labels_as_on_the_cpu(method, count, monkeypatch):
    def run(place):
        model, words = tiny.build("flan")
        options = dict(model=place(model), tokenizer=words, shots=2, test_rows=2, sentence_model="none")
        call, key = (bbt_ipt.tune, "optimizer") if method in SEARCHES else (bbt_ipt.baseline, "method")
        return call(
            tiny.reviews(16, ("good", "bad") if method == "surrogate" else ("very good", "bad")),
            **{key: method},
            **options,
            **(SEARCHES | BASELINES)[method],
        )

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (2**34, 2**35))
    with PretendGpus():
        record = run(lambda model: on_gpus(model, count)).record
    assert record["ran_on"] == "cuda:0"
    assert record["train_loss"] == pytest.approx(run(lambda model: model).record["train_loss"], abs=1e-2)


@pytest.mark.parametrize("count", [1, 2])
def test_generation_rewards_and_msf(count, talker, styles, gpus):
    model = on_gpus(transformers.AutoModelForCausalLM.from_pretrained(talker), count)
    options = dict(model=model, subspace=styles, max_new_tokens=3, system="be brief", test_rows=2, shots=3)
    assert bbt_ipt.tune(tiny.rewrites(), budget=10, **options).record["subspace"]["measured_dim"] > 0
    rewarded = bbt_ipt.tune(tiny.prompts(), reward="regex=^green$", guard=False, budget=60, **options)
    assert rewarded.predict(["the film was red"]) == ["green"]
    options.pop("subspace")
    assert bbt_ipt.baseline(tiny.prompts(), method="best-of-n", reward="json", samples=2, **options).record["cost"][
        "answers"
    ]
    (suite := Path("suite")).mkdir()
    tiny.write_jsonl(suite / "rewrites.jsonl", tiny.rewrites())
    tiny.write_csv(suite / "reviews.csv", tiny.reviews())
    folder = bbt_ipt.learn_subspace(suite, model=model, tune="lora", steps=2, batch_size=2, shots=2, out="learned")
    assert bbt_ipt.inspect(folder)["dim"] == 2


@pytest.mark.parametrize("name", ["flan", "pegasus", "opt", "convbert"])
def test_scoring_a_population_copies_and_reads_a_few_times(name, gpus):
    model, words = tiny.build(name)
    frozen = wrap_model(model.to("cuda"), words)
    adapters, inputs = random_adapters(frozen, 20).to("cuda"), inputs_for(frozen, "several tokens")
    LocalBackend(frozen).log_probs(adapters, inputs)
    gpus.counts.clear()
    LocalBackend(frozen).log_probs(adapters, inputs)
    assert gpus.counts["copies"] == 0
    assert gpus.counts["reads"] <= 4  # the result, and transformers' own look at the mask of each length of row


def test_a_step_of_generation_copies_and_reads_a_few_times_whatever_the_population(gpus):
    model, words = tiny.build("llama-chat")
    frozen, spent = wrap_model(model.to("cuda"), words), []
    loras, inputs = random_loras(frozen, 20).to("cuda"), inputs_for(frozen, "reference")
    for tokens in (2, 12):
        gpus.counts.clear()
        frozen.generate(loras, inputs, Decoding(tokens))
        spent.append(np.array([gpus.counts["copies"], gpus.counts["reads"]]))
    assert ((spent[1] - spent[0]) / 10 <= [3, 1]).all()


def test_batches_follow_the_free_memory(gpus, monkeypatch):
    def budget(free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (free, 2**35))
        model, words = tiny.build("llama-chat")
        return wrap_model(model.to("cuda"), words).budget.tokens

    assert budget(2**27) == pytest.approx(4 * budget(2**25), rel=0.01)


@pytest.mark.parametrize("work", ["generate", "measure"])
def test_running_out_of_memory_halves_the_batch_and_goes_on(work):
    frozen = wrap_model(*tiny.build("llama-chat"))
    backend, loras, inputs = LocalBackend(frozen), random_loras(frozen, 4), inputs_for(frozen, "reference")
    expected = backend.generate(loras, inputs, Decoding(4))

    def scarce(layer, given):
        if given[0].shape[:-1].numel() > (40 if work == "generate" else 60):
            raise torch.OutOfMemoryError

    frozen.model.model.layers[0].mlp.up_proj.register_forward_pre_hook(scarce)
    inputs, before = inputs if work == "generate" else inputs.take([*range(5)] * 4), frozen.budget.tokens
    if work == "generate":
        assert backend.generate(loras, inputs, Decoding(4)) == expected
    else:
        assert backend.measure(loras[0], inputs, FromErrors())
    assert frozen.budget.tokens < before


def test_a_lora_shares_the_weights_of_an_8_bit_model(model):
    frozen = load_model(model, Loading("cpu", "float32", quantize="int8"))
    twin = Lora().private_copy(frozen, 0).model
    held = [
        layer.state.CB for layer in twin.modules() if getattr(getattr(layer, "state", None), "CB", None) is not None
    ]
    held += [weight for weight in twin.parameters() if not weight.requires_grad]
    assert {weight.data_ptr() for weight in held} <= {weight.data_ptr() for weight in frozen.model.parameters()}


def test_another_librarys_trainer_keeps_to_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    arguments = confined(transformers.TrainingArguments, torch.device("cpu"))(output_dir="out")
    assert (arguments.use_cpu, arguments.n_gpu, arguments.device.type) == (True, 0, "cpu")
    assert confined(transformers.TrainingArguments, torch.device("cuda", 0)).func.n_gpu == 1
    with pytest.raises(bbt_ipt.BbtIptError, match="CUDA_VISIBLE_DEVICES=1"):
        confined(transformers.TrainingArguments, torch.device("cuda", 1))
