"""What several test files share."""

import json
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch

from bbt_ipt.core.adaptation import Adapters, Basis, Loras, Prompts
from bbt_ipt.core.records import Decoding, Example, Inputs
from bbt_ipt.core.templates import default_template
from bbt_ipt.models.loading import wrap_model
from bbt_ipt.models.places import last_places, top_places

every_architecture = pytest.mark.parametrize("name", tiny.ARCHITECTURES)

each_family = pytest.mark.parametrize("name", ["flan", "bart", "roberta", "gpt2", "llama-chat"])

TEXTS = ["good", "the film was very very good", "a", "the meal was bad", "the trip was red"]

ANSWERS = {
    "one token": [("good", "bad", "red")],
    "several tokens": [("very good", "very bad", "no", "very very red film")],
    "same length": [("very good", "very bad")],
    "one begins another": [("very", "very good", "bad")],
    "ragged": [("good", "very bad"), ("red", "green", "the blue film"), ("yes", "no")],
    "reference": [("the film was good",), ("no",)],
}


@cache
def prompted(name):
    return wrap_model(*tiny.build(name))


def inputs_for(model, case, texts=TEXTS):
    kind = {"reference": "generation", "ragged": "choice"}.get(case, "classification")
    answers = ANSWERS[case]
    examples = tuple(Example(text, answers[n % len(answers)]) for n, text in enumerate(texts))
    return Inputs(kind, default_template(model.info, kind), 64, examples)


def random_prompts(model, count=3, length=4, scale=1):
    generator = torch.Generator().manual_seed(0)
    return Prompts(torch.randn(count, length, model.info.hidden_size, generator=generator) * 0.3 * scale)


def random_adapters(model, count=3, layers=None, scale=1):
    generator, places = torch.Generator().manual_seed(0), model.adapters.places
    names = top_places(places, layers)
    down = {name: torch.randn(3, places[name].inputs, generator=generator) * 0.3 for name in names}
    up = {name: torch.randn(places[name].outputs, 2, generator=generator) * 0.3 for name in names}
    return Adapters(torch.randn(count, len(names), 2, 3, generator=generator) * scale, Basis(down, up))


def random_loras(model, count):
    generator, places = torch.Generator().manual_seed(0), last_places(model.places)
    down = {name: torch.randn(3, place.inputs, generator=generator) * 0.3 for name, place in places.items()}
    up = {name: torch.randn(place.outputs, 3, generator=generator) * 0.3 for name, place in places.items()}
    return Loras(torch.randn(count, len(places), 3, generator=generator) * 3, Basis(down, up))


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])])


def fake_run(task, method, seed, score, folder=None, **more):
    cost = dict.fromkeys(("evaluations", "forward_examples", "backward_examples", "seconds", "peak_memory_mb"), 1)
    record = {
        "format": 1,
        "task": task,
        "method": method,
        "seed": seed,
        "metric": "accuracy",
        "test_score": score,
        "cost": cost,
    }
    folder = Path("runs") / (folder or f"{task}-{method}-{seed}")
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record | more))


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def texts_of(model, candidate, inputs, most):
    return [answer.text for answer in model.generate(candidate, inputs, Decoding(most))[0]]
