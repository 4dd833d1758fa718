"""Export, search, export and serving on a real llama-server, with a tiny model."""

import json
import os
import re
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import tiny

import bbt_ipt
from bbt_ipt.backends.connection import Connection
from experiments.benchmarks import llama_gguf, llama_server, ollama_server

pytestmark = pytest.mark.skipif(
    not (shutil.which("llama-server") or os.environ.get("BBT_IPT_NEEDS_LLAMA")),
    reason="llama-server is not on the PATH; .ci/run installs it",
)
KEY = "a-key-for-this-test"
SEARCH = dict(reward="regex=^green$", guard=False, budget=120, max_new_tokens=4, system="be brief")
TEXTS = [row["prompt"] for row in tiny.prompts(12)]


def readable(text):
    """A random model writes broken characters, which each side mends in its own way."""
    return text.encode("ascii", "ignore").strip()


def convert(folder, path, change=None):
    return llama_gguf.convert(folder, path, splitting="llama-bpe", change=change)  # it looks a whole word up first


@contextmanager
def serving(*arguments, port=None):
    # Its half-precision cache would tip the close calls of a random model.
    with llama_server.serving(*arguments, "-ctk", "f32", "-ctv", "f32", "-fa", "off", port=port) as address:
        yield f"llama.cpp://{address}"


@pytest.fixture(scope="module")
def base(talker, tmp_path_factory):
    return convert(talker, tmp_path_factory.mktemp("base") / "base.gguf")


@pytest.fixture(scope="module")
def start(styles, base, tmp_path_factory):
    """The arguments of the command that exporting the basis prints."""
    said = bbt_ipt.export(styles, tmp_path_factory.mktemp("basis"), format="gguf")
    program, _, _, *others = shlex.split(said.splitlines()[-1])
    assert program == "llama-server"
    return ["-m", base, *others]


@pytest.fixture(scope="module")
def server(start):
    with serving(*start) as address:
        yield address


def test_a_search_through_the_server_finds_what_a_local_one_does(server, styles, rewarded, monkeypatch):
    monkeypatch.setattr("bbt_ipt.models.loading.load_weights", None)
    settings = httpx.get(loras := f"{server.replace('llama.cpp', 'http')}/lora-adapters", trust_env=False).json()
    tuned = bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=server, out="run", **SEARCH)
    assert tuned.record["test_score"] == bbt_ipt.load(rewarded).record["test_score"] == 1
    assert (tuned.record["ladder"]["untuned"], tuned.record["ran_on"]) == (0, "llama.cpp")
    assert bbt_ipt.load("run", backend=server).predict(TEXTS) == ["green"] * 12
    assert httpx.get(loras, trust_env=False).json() == settings


def test_rows_with_answers_are_tuned_on_their_metric(server, styles):
    rows = [{"prompt": row["prompt"], "completion": "blue"} for row in tiny.prompts()]
    tuned = bbt_ipt.tune(rows, subspace=styles, backend=server, shots=4, budget=12, max_new_tokens=4)
    assert (tuned.record["config"]["loss"], tuned.record["test_score"]) == ("metric", 100)


def test_every_request_has_every_scale_and_no_cache(server, rewarded, monkeypatch):
    asked, send = [], Connection.send
    monkeypatch.setattr(
        Connection, "send", lambda *given, **body: asked.append(body.get("json")) or send(*given, **body)
    )
    bbt_ipt.load(rewarded, backend=server).predict(TEXTS)
    assert {(len(body["lora"]), body["cache_prompt"]) for body in filter(None, asked)} == {(3, False)}


@pytest.mark.parametrize("method", ["surrogate", "lora"])
def test_an_exported_lora_answers_on_the_server_as_the_run_does(method, talker, base):
    """A search's has measured directions. The baseline's changes queries and keys too."""
    options = dict(model=talker, shots=8, max_new_tokens=5, out="run")
    if method == "lora":
        tuned = bbt_ipt.baseline(tiny.rewrites(), method="lora", steps=50, learning_rate=0.01, **options)
    else:
        tuned = bbt_ipt.tune(tiny.rewrites(), budget=12, **options)
    tuned.export("tuned.gguf", format="gguf")
    untuned = bbt_ipt.baseline(tiny.rewrites(), method="zero-shot", **options | {"out": None}).predict(TEXTS)
    with serving("-m", base, "--lora", "tuned.gguf") as address:
        served = bbt_ipt.load("run", backend=address).predict(TEXTS)
    assert list(map(readable, served)) == list(map(readable, tuned.predict(TEXTS))) != list(map(readable, untuned))


def test_the_cards_commands_serve_the_run(rewarded, base):
    bbt_ipt.export(rewarded, "tuned.gguf", format="gguf")
    card = Path("tuned.gguf.md").read_text()
    *_, flag, lora = shlex.split(re.search(r"^llama-server .*", card, re.M)[0])
    request = json.loads(shlex.split(re.search(r"-d .*", card)[0].replace("YOUR TEXT", TEXTS[1]))[1])
    assert request["messages"][0] == {"role": "system", "content": "be brief"}
    with serving("-m", base, flag, lora, "--jinja", "--chat-template", tiny.TURNS) as address:
        reply = httpx.post(f"{address.replace('llama.cpp', 'http')}/v1/chat/completions", json=request, trust_env=False)
    assert reply.json()["choices"][0]["message"]["content"].strip() == "green"


def test_a_server_without_the_basis_in_its_order_is_refused(start, styles, cli):
    tiny.write_jsonl(Path("a.jsonl"), tiny.prompts())
    loras = start[-1].split(",")
    for arguments in (start[:2], [*start[:-1], ",".join(loras[::-1])], [*start[:-1], ",".join(loras[:2])]):
        with serving(*arguments) as address:
            cli("ist", "a.jsonl", "--reward", "json", "--subspace", styles, "--backend", address, fails="--format gguf")


def test_another_model_of_the_same_shape_is_refused(start, styles, talker):
    other = convert(talker, "other.gguf", lambda name, weight: weight.flip(0) if "lm_head" in name else weight)
    with serving("-m", other, *start[2:]) as address, pytest.raises(bbt_ipt.BbtIptError, match="another model"):
        bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=address, **SEARCH)


def test_the_key_is_sent_and_never_saved(start, styles, monkeypatch):
    with serving(*start, "--api-key", KEY) as address:
        with pytest.raises(bbt_ipt.BbtIptError, match="LLAMA_API_KEY"):
            bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=address, **SEARCH)
        monkeypatch.setenv("LLAMA_API_KEY", KEY)
        bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=address, out="run", **SEARCH)
    assert not any(KEY.encode() in path.read_bytes() for path in Path("run").iterdir())


def test_a_full_context_is_reported_with_its_fix(start, rewarded):
    with serving(*start, "-c", "256", "-np", "1") as address, pytest.raises(bbt_ipt.BbtIptError, match="larger -c"):
        bbt_ipt.load(rewarded, backend=address).predict(["film " * 300])


def test_a_search_goes_on_after_the_server_was_gone(start, styles, server, monkeypatch):
    monkeypatch.setenv("BBT_IPT_PATIENCE", "0.2")
    whole = bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=server, **SEARCH).record
    running = serving(*start)
    address = running.__enter__()

    def stop(progress):
        if progress["generation"] == 2:
            running.__exit__(None, None, None)

    with pytest.raises(bbt_ipt.BbtIptError, match="does not answer"):
        bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=address, out="run", callback=stop, **SEARCH)
    resumed = bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=server, out="run", resume=True, **SEARCH).record
    assert (resumed["z"], resumed["cost"]["answers"]) == (whole["z"], whole["cost"]["answers"])


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH; .ci/run installs it")
def test_the_cards_modelfile_gives_ollama_the_runs_answers(rewarded, talker):
    tuned = bbt_ipt.load(rewarded)
    card = Path(f"{tuned.export('tuned.gguf', format='gguf')}.md")
    convert(talker, Path(re.search(r"(?m)^FROM (.*)$", card.read_text())[1]))
    with ollama_server.serving(card) as address:
        asked = {"model": ollama_server.MODEL, "messages": [{"role": "user", "content": TEXTS[0]}], "max_tokens": 4}
        reply = httpx.post(f"http://{address}/v1/chat/completions", json=asked, trust_env=False, timeout=60).json()
    assert reply["choices"][0]["message"]["content"].strip() == tuned.predict(TEXTS[:1])[0] == "green"
