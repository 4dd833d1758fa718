"""A run as a chat model: behind OpenAI's protocol, through OpenAI's own client, and in the terminal."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import families
import openai
import pytest
import uvicorn
from families import said
from hypothesis import given
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.wire import Limits
from bbt_ipt.core.records import Decoding
from bbt_ipt.inference import endpoint
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.inference.replying import End, Reply
from bbt_ipt.models.picking import Answer
from bbt_ipt.models.streaming import Stream
from bbt_ipt.store.runs import read_run
from bbt_ipt.tasks.task import Row

TOKEN = "a-token-for-this-test"


@contextmanager
def served(folder, **limits):
    answerer = Answerer(read_run(folder), Compute())
    answerer.load()
    app = endpoint.make_app(answerer, Limits(**limits), TOKEN)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            yield openai.OpenAI(
                base_url=url, api_key=TOKEN, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
            )
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"], ids=["our decoder", "the stock loop"])
def folder(request, tmp_path_factory):
    model = families.save(request.param, tmp_path_factory.mktemp("model"))
    return bbt_ipt.tune(
        families.chats(), model=model, budget=2, max_new_tokens=12, out=tmp_path_factory.mktemp("run")
    ).folder


@pytest.fixture(scope="module")
def client(folder):
    with served(folder) as own:
        yield own


def ask(client, *texts, **more):
    return client.chat.completions.create(model="any", messages=said(*texts), **more)


def test_concurrent_streams_give_predicts_answers(client, folder):
    def streamed(texts):
        chunks = list(ask(client, *texts, stream=True, stream_options={"include_usage": True}))
        assert chunks[-1].usage.completion_tokens > 1
        assert chunks[-2].choices[0].finish_reason in ("stop", "length")
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])

    conversations = [[text] for text in (*families.NEW, "xyz", "été")] + [["a", "b", "the film"]]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(streamed, conversations))
    assert answers == bbt_ipt.load(folder).predict([{"messages": said(*texts)} for texts in conversations])
    assert [model.id for model in client.models.list()] == [read_run(folder).record.task]


def test_limits_stops_and_sampling(client):
    text = families.NEW[0]
    whole, cut, stopped = ask(client, text), ask(client, text, max_tokens=2), ask(client, text, stop=[", OPT"])
    ends = [(one.choices[0].message.content, one.choices[0].finish_reason) for one in (whole, cut, stopped)]
    assert ends == [(families.ANSWER, "stop"), ("Answer yes", "length"), ("Answer yes", "stop")]
    assert (cut.usage.completion_tokens, cut.usage.total_tokens) == (2, cut.usage.prompt_tokens + 2)
    first, again = (
        [one.message.content for one in ask(client, text, temperature=2, seed=1, n=3).choices] for _ in "ab"
    )
    assert first == again and len(set(first)) == 3


@pytest.mark.parametrize(
    ("more", "status", "words"),
    [
        (dict(temperature=-1), 400, "temperature"),
        (dict(max_tokens=10**6), 413, "over the limit"),
        (dict(tools=[{"type": "function", "function": {"name": "a"}}]), 400, "does not offer tools"),
        (dict(messages=said("very " * 2000), stream=True), 400, "context_length_exceeded"),
        (dict(messages=[{"role": "system", "content": "a"}]), 400, "no text of the user"),
        (dict(extra_headers={"Authorization": "Bearer wrong"}), 401, "invalid_api_key"),
    ],
)
def test_errors_have_openais_shape(client, more, status, words):
    with pytest.raises(openai.APIStatusError) as raised:
        client.chat.completions.create(**{"model": "any", "messages": said("a")} | more)
    assert (raised.value.status_code, raised.value.type) == (status, "invalid_request_error")
    assert words in f"{raised.value.message} {raised.value.code}"


@pytest.mark.parametrize("streams", [True, False])
def test_a_client_that_leaves_stops_its_work_and_frees_its_place(folder, streams, monkeypatch):
    steps, add = [], Answer.add

    def slowly_and_without_end(self, token):
        steps.append(time.sleep(0.02))
        add(self, 50)

    monkeypatch.setattr(Answer, "add", slowly_and_without_end)
    with served(folder, queue=1) as client:
        if streams:
            with ask(client, "a", max_tokens=400, stream=True), pytest.raises(openai.RateLimitError):
                ask(client, "b")
        else:
            with pytest.raises(openai.APITimeoutError):
                ask(client, "a", max_tokens=400, timeout=0.5)
        time.sleep(0.3)
        assert ask(client, "b", max_tokens=1).choices[0].finish_reason == "length"
    assert len(steps) < 100


def test_concurrent_requests_share_a_batch(client, monkeypatch):
    passes, advance = [], Stream.advance
    monkeypatch.setattr(Stream, "advance", lambda self: (passes.append(time.sleep(0.05)), advance(self)))
    ask(client, families.NEW[0])
    alone = len(passes)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: ask(client, text), families.KNOWN[:8]))
    assert len(passes) - alone < 5 * alone


@given(st.text("ab ", max_size=12), st.lists(st.text("ab", min_size=1, max_size=3), max_size=2))
def test_the_pieces_of_a_stream_never_run_past_a_stop(text, stops):
    pieces = []
    reply = Reply(Row("a"), Decoding(9), stops, pieces.append)
    for size in range(len(text) + 1):
        reply.has_come_to(text[:size], End("length", 0, size), size == len(text))
    sent = "".join(pieces[:-1])
    assert text.startswith(sent) and not any(stop in sent for stop in stops)
    assert sent == text or any(text[len(sent) :].startswith(stop) for stop in stops)


def test_chat_reads_a_turn_from_each_line_and_remembers_the_earlier_ones(folder, cli):
    tuned = bbt_ipt.load(folder)
    (first,) = tuned.predict(families.NEW[:1])
    (second,) = tuned.predict([{"messages": said(families.NEW[0], first, "the meal was red")}])
    assert cli("chat", folder, stdin=f"{families.NEW[0]}\n\nthe meal was red\n").stdout == f"{first}\n{second}\n"
    assert f"Tuned:   {first}\nUntuned: " in cli("chat", folder, "--untuned", stdin=families.NEW[0]).stdout


def test_the_untuned_model_is_not_shown_the_tuned_answers(folder, cli):
    tuned = bbt_ipt.load(folder)
    first = "".join(tuned.chat(said(families.NEW[0]), untuned=True))
    second = "".join(tuned.chat(said(families.NEW[0], first, "the meal was red"), untuned=True))
    shown = cli("chat", folder, "--untuned", stdin=f"{families.NEW[0]}\nthe meal was red\n").stdout
    assert shown.endswith(f"Untuned: {second}\n")


def test_a_run_that_labels_says_so(run, cli):
    cli("chat", run, stdin="a\n", fails="Use `bbt-ipt predict`")
    with served(run) as client, pytest.raises(openai.BadRequestError, match="writes no replies"):
        ask(client, "a")
