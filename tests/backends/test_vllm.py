"""Against a stand-in that has vLLM's routes and its traps, and against a real server wherever one is named."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers

import bbt_ipt
from bbt_ipt.backends.connection import Connection
from bbt_ipt.backends.text_server import TextServer

SEARCH = dict(reward="regex=^green$", guard=False, budget=60, max_new_tokens=4)
TEXTS = [row["prompt"] for row in tiny.prompts(6)]


class StandIn(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.tokenizer = folder, transformers.AutoTokenizer.from_pretrained(folder)
        self.models, self.names, self.most_rank = {folder: self.base()}, [], 64
        self.troubles = []
        """What the next requests for completions meet."""
        self.address = f"vllm://127.0.0.1:{self.server_port}"

    def base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder)

    def load_lora_adapter(self, lora_name, lora_path):
        if json.loads(Path(lora_path, "adapter_config.json").read_text())["r"] > self.most_rank:
            return 400, {"error": {"message": "LoRA rank is greater than max_lora_rank"}}
        self.names.append(lora_name)
        self.models[lora_name] = peft.PeftModel.from_pretrained(self.base(), lora_path)
        return 200, "Success"

    def unload_lora_adapter(self, lora_name):
        return (200, "Success") if self.models.pop(lora_name, None) else (404, {"error": {"message": "not found"}})

    def completions(self, model, prompt, max_tokens, stop_token_ids, repetition_penalty=5.0, **_):
        trouble = self.troubles.pop(0) if self.troubles else None
        if trouble == "restart":
            self.models = {self.folder: self.models[self.folder]}
        elif trouble:
            return trouble, {"error": {"message": "trouble"}}
        if model not in self.models:
            return 404, {"error": {"message": f"The model `{model}` does not exist."}}
        settings = dict(
            max_new_tokens=max_tokens, eos_token_id=stop_token_ids, repetition_penalty=float(repetition_penalty)
        )
        made = [self.models[model].generate(input_ids=torch.tensor([ids]), **settings)[0, len(ids) :] for ids in prompt]
        choices = [
            {
                "index": number,
                "text": self.tokenizer.decode(ids, skip_special_tokens=True),
                "finish_reason": "stop" if ids[-1] in stop_token_ids else "length",
            }
            for number, ids in enumerate(made)
        ]
        return 200, {"choices": choices[::-1]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": self.server.folder, "root": self.server.folder, "parent": None}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(*getattr(self.server, self.path.removeprefix("/v1/"))(**request))

    def reply(self, status, content):
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(200 if status == "cut" else status)
        self.send_header("Content-Length", str(len(body) + (status == "cut")))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(talker):
    with StandIn(talker) as made:
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def test_each_candidate_has_a_new_name_and_none_stays(server, styles):
    tuned = bbt_ipt.tune(tiny.prompts(), subspace=styles, backend=server.address, **SEARCH)
    assert tuned.record["test_score"] == 1
    assert len(set(server.names)) == len(server.names) > 3
    assert list(server.models) == [server.folder]


@pytest.mark.parametrize("troubles", [[], [429, 503], ["cut"], ["restart"]])
def test_answers_equal_local_ones_through_passing_troubles(server, talker, troubles):
    tuned = bbt_ipt.tune(tiny.rewrites(), model=talker, shots=8, budget=8, max_new_tokens=5, out="run")
    server.troubles = list(troubles)
    assert bbt_ipt.load("run", backend=server.address).predict(TEXTS) == tuned.predict(TEXTS)


def test_a_failure_unloads_too(server, rewarded):
    tuned = bbt_ipt.load(rewarded, backend=server.address)
    tuned.predict(TEXTS)
    server.troubles, loaded = [500], len(server.names)
    with pytest.raises(bbt_ipt.BbtIptError, match="answered 500"):
        tuned.predict(TEXTS)
    assert (len(server.names), list(server.models)) == (loaded + 1, [server.folder])


def test_a_rank_over_the_servers_names_the_flag(server, rewarded):
    server.most_rank = 16
    with pytest.raises(bbt_ipt.BbtIptError, match="--max-lora-rank 32"):
        bbt_ipt.load(rewarded, backend=server.address).predict(TEXTS)


@pytest.mark.parametrize("scheme", ["vllm", "llama.cpp"])
def test_planning_says_what_a_text_server_can_not_do(scheme, server, task, styles, run, cli):
    backend = ("--backend", server.address.replace("vllm", scheme))
    rows = (tiny.write_jsonl(Path("a.jsonl"), tiny.rewrites()), "--subspace", styles, *backend)
    cli("ist", task, *backend, fails="needs the likelihood of a given answer")
    cli("predict", run, task, *backend, fails="needs the likelihood of a given answer")
    cli("ist", *rows, "--loss", "cross-entropy", fails="Give --loss metric")
    cli("ist", *rows, "--optimizer", "adam", fails="needs gradients")
    cli("ist", *rows, "--measure", fails="needs measured directions")


@pytest.mark.skipif("BBT_IPT_VLLM" not in os.environ, reason="BBT_IPT_VLLM names no vllm:// server of the chat model")
def test_a_real_server():
    record = bbt_ipt.tune(
        "questions", reward="json", max_new_tokens=64, budget=400, backend=os.environ["BBT_IPT_VLLM"]
    ).record
    assert record["test_score"] > record["ladder"]["untuned"] + 0.5


def test_our_own_token_is_never_sent_to_another_server(server, rewarded, monkeypatch):
    sent, connect = [], Connection.__init__
    monkeypatch.setattr(Connection, "__init__", lambda self, url, key: sent.append(key) or connect(self, url, key))
    monkeypatch.setenv("BBT_IPT_TOKEN", "ours")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    bbt_ipt.load(rewarded, backend=server.address).predict(TEXTS)
    assert sent == [None]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda choices: [], "would not"),
        (lambda choices: [choice | {"text": None} for choice in choices], "would not"),
        (lambda choices: [choice | {"finish_reason": "abort"} for choice in choices], "gave up on an answer"),
        (
            lambda choices: [choice | {"text": "same", "finish_reason": "stop"} for choice in choices],
            "as if it had none",
        ),
    ],
    ids=["no answers", "no text", "aborted", "the LoRA has no effect"],
)
def test_a_reply_that_holds_no_whole_answer_of_the_run_is_refused(server, rewarded, monkeypatch, spoil, message):
    content = TextServer._content

    def spoiled(self, reply):
        said = content(self, reply)
        return said | {"choices": spoil(said["choices"])} if "choices" in said else said

    monkeypatch.setattr(TextServer, "_content", spoiled)
    with pytest.raises(bbt_ipt.BbtIptError, match=message):
        bbt_ipt.load(rewarded, backend=server.address).predict(TEXTS)
