import gc
import json
from functools import cache

import pytest
import tiny
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, settings

import bbt_ipt
from bbt_ipt_cli.main import main

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a case that runs a model takes minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)  # tiny models only lose by threads


@pytest.fixture(scope="module", autouse=True)
def quick_runs():
    """Every run collects garbage before it measures its memory, which adds up over hundreds of tiny ones."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def float32_on_gpus_too():
    """Many tests compare scores to four places. Those of bfloat16 ask for it by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def tiny_sentence_encoder(model_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BBT_IPT_SENTENCE_MODEL", model_folder("bert"))
        yield


@pytest.fixture(scope="session", autouse=True)
def short_answers():
    """A random model never ends an answer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bbt_ipt.tasks.task.DEFAULT_NEW_TOKENS", 8)
        yield


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BBT_IPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("BBT_IPT_TOKEN", raising=False)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda name: tiny.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def model(model_folder):
    return model_folder("flan")


@pytest.fixture(scope="session")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    tiny.write_csv(folder / "moods.csv", tiny.reviews(80))
    tiny.write_csv(folder / "colours.csv", tiny.reviews(90, ("green", "very red", "very blue"), seed=1))
    for name, rows in (("questions", tiny.questions()), ("rewrites", tiny.rewrites())):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="session")
def subspace(suite, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("msf")
    small = dict(dim=3, prompt_length=4, prompt_steps=8, steps=16, shots=4)
    return str(bbt_ipt.learn_subspace(suite, model=model, out=folder / "tiny", prompt_dir=folder / "prompts", **small))


@pytest.fixture(scope="session")
def adapters(suite, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("msf")
    small = dict(tune="adapter", dim=3, steps=8, shots=6)
    return str(bbt_ipt.learn_subspace(suite, model=model, out=folder / "tiny", prompt_dir=folder / "slopes", **small))


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    return str(tiny.write_csv(tmp_path_factory.mktemp("task") / "reviews.csv", tiny.reviews(60, ("yes", "no"), seed=2)))


@pytest.fixture
def cli():
    """Runs a command in this process. With `fails`, expects one error line that holds those words."""

    def run(*arguments, fails=None, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        if fails is None:
            assert result.exit_code == 0, result.stderr
        else:
            assert result.exit_code != 0
            assert fails in result.stderr.strip().splitlines()[-1]
        return result

    return run


@pytest.fixture(scope="session")
def run(task, subspace, tmp_path_factory):
    return bbt_ipt.tune(task, subspace=subspace, budget=20, out=tmp_path_factory.mktemp("run")).folder


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return tiny.save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def styles(talker, tmp_path_factory):
    """A LoRA subspace whose three codes each make the talker say one word."""
    suite = tmp_path_factory.mktemp("words")
    for word in ("red", "green", "blue"):
        system = [{"role": "system", "content": "be brief"}]
        turns = (
            [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": word}]
            for row in tiny.prompts()
        )
        tiny.write_jsonl(suite / f"{word}.jsonl", [{"messages": system * (n % 2) + own} for n, own in enumerate(turns)])
    small = dict(tune="lora", steps=100, batch_size=6, shots=12)
    return str(bbt_ipt.learn_subspace(suite, model=talker, out=tmp_path_factory.mktemp("msf") / "words", **small))


@pytest.fixture(scope="session")
def rewarded(styles, tmp_path_factory):
    """A run that has learned to say green."""
    options = dict(
        subspace=styles, reward="regex=^green$", guard=False, budget=120, max_new_tokens=4, system="be brief"
    )
    return bbt_ipt.tune(tiny.prompts(), out=tmp_path_factory.mktemp("rewarded"), **options).folder
