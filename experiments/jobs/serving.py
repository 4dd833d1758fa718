"""Serves a run of SmolLM2 by our endpoint, llama-server and Ollama, and compares their answers with `predict`'s.

The last two get an 8-bit base and the exported GGUF LoRA. Run nothing else beside this.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx
import openai

import bbt_ipt
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from experiments.benchmarks import llama_gguf, llama_server, ollama_server
from experiments.jobs import baking, records
from experiments.jobs.records import Figures

_CLIENTS = 8
_COLUMNS = {
    "same": "Answers the same as predict's, %",
    "right": "Right answers, %",
    "one_client": "Tokens a second, one client",
    "eight_clients": "Eight clients",
}


@contextmanager
def _ours(run: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "bbt_ipt_cli", "serve", "--run", str(run), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            yield next(filter(None, (re.search(r"127\.0\.0\.1:\d+", line) for line in process.stderr)))[0]
        finally:
            process.kill()


def _streamed(client: openai.OpenAI, question: str) -> tuple[str, int]:
    """The answer, and its tokens."""
    chunks = list(
        client.chat.completions.create(
            model=ollama_server.MODEL,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=baking.ANSWER_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    answer = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert chunks[-1].usage
    return answer.strip(), chunks[-1].usage.completion_tokens


def _asked(client: openai.OpenAI, questions: list[str], clients: int) -> tuple[list[str], float]:
    """The answers, and the tokens a second."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(partial(_streamed, client), questions))
    return [answer for answer, _ in replies], sum(tokens for _, tokens in replies) / (time.perf_counter() - began)


def measure(
    server: Callable[[], AbstractContextManager[str]], questions: list[str], predicted: list[str], case: str | None
) -> Figures:
    with server() as address:
        connection = httpx.Client(trust_env=False, timeout=600)
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", http_client=connection)
        _asked(client, questions[:1], 1)
        _, one_client = _asked(client, questions[: _CLIENTS // 2], 1)
        answers, eight_clients = _asked(client, questions, _CLIENTS)
    different = [pair for pair in zip(predicted, answers, strict=True) if pair[0] != pair[1]]
    print(*different[:4], sep="\n")
    return {
        "same": 100 * (1 - len(different) / len(answers)),
        "right": baking.share_right(case, answers) if case else None,
        "one_client": one_client,
        "eight_clients": eight_clients,
    }


def _export(tuned: bbt_ipt.Tuned, folder: Path) -> tuple[Path, Path, Path]:
    """The 8-bit base under the name that the card gives it, the LoRA, and the card."""
    lora = tuned.export(folder / "tuned.gguf", format="gguf")
    card = Path(f"{lora}.md")
    base = folder / re.findall(r"^FROM \./(.*)$", card.read_text(encoding="utf-8"), re.MULTILINE)[0]
    whole = llama_gguf.convert(tuned.record["model"]["name"], folder / "whole.gguf")
    subprocess.run(["llama-quantize", whole, str(base), "Q8_0"], check=True, capture_output=True)
    return base, lora, card


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.option("--case", type=click.Choice(list(baking.CASES)), help="The baked prompt, whose questions are then asked.")
@click.option("--results", type=Path, default=records.RESULTS / "serving.jsonl")
def main(run: Path, case: str | None, results: Path) -> None:
    lines = (files.DATA / "examples" / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    questions = baking.questions_of(case) if case else [json.loads(line)["prompt"] for line in lines[: 2 * _CLIENTS]]
    tuned = bbt_ipt.load(run, max_new_tokens=baking.ANSWER_TOKENS)
    predicted = list(map(str, tuned.predict(questions)))
    with TemporaryDirectory() as scratch:
        base, lora, card = _export(tuned, Path(scratch))
        servers: dict[str, Callable[[], AbstractContextManager[str]]] = {
            "bbt-ipt serve": partial(_ours, run),
            "llama-server": partial(llama_server.serving, "-m", base, "--lora", lora, "-np", _CLIENTS, "-c", 4096),
            "Ollama": partial(ollama_server.serving, card),
        }
        for name, server in servers.items():
            key = {
                "model": Path(tuned.record["model"]["name"]).name,
                "task": case or tuned.record["task"],
                "server": name,
            }
            records.keep(results, key, partial(measure, server, questions, predicted, case))
    runs = records.read(results)
    rows = [
        [*own.values(), *(records.mean_of(runs, figure, **own) for figure in _COLUMNS)]
        for own in records.distinct(runs, "model", "task", "server")
    ]
    files.write_text(
        results.with_suffix(".md"), markdown_table(["Model", "Run", "Server", *_COLUMNS.values()], rows) + "\n"
    )


if __name__ == "__main__":
    main()
