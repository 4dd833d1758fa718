"""A search and its result on llama-server, against the local ones. Give the chat model's unquantized GGUF file."""

import json
import shlex
import subprocess
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import click
import httpx
import torch

import bbt_ipt
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import CHAT_MODEL
from experiments.benchmarks.llama_server import serving
from experiments.benchmarks.workload import processor

_SEARCH: dict[str, Any] = {"reward": "json", "budget": 300, "max_new_tokens": 40, "shots": 8, "test_rows": 16}
_COMPARED_ROWS, _TIMED_ROWS, _TIMED_TOKENS = 24, 4, 32


def _seconds_an_answer(address: str, prompts: list[str], scales: list[float]) -> float:
    loras = [{"id": number, "scale": scale} for number, scale in enumerate(scales)]
    fixed = {"n_predict": _TIMED_TOKENS, "ignore_eos": True, "temperature": 0, "cache_prompt": False, "lora": loras}
    with httpx.Client(timeout=600, trust_env=False) as client:
        replies = [client.post(f"http://{address}/completion", json={"prompt": text, **fixed}) for text in prompts]
    return fmean(reply.json()["timings"]["prompt_ms"] + reply.json()["timings"]["predicted_ms"] for reply in replies)


def measure(gguf: Path, kinds: list[str], scratch: Path) -> dict[str, str]:
    lines = (files.DATA / "examples" / "questions.jsonl").read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines[:_COMPARED_ROWS]]
    local = bbt_ipt.tune("questions", out=scratch / "run", **_SEARCH)
    lora, figures = local.export(scratch / "tuned.gguf", format="gguf"), {}
    figures["The local search's reward"] = f"{local.record['test_score']:.2f}"
    with serving("-m", gguf, "--lora", lora) as address:
        served = bbt_ipt.load(scratch / "run", backend=f"llama.cpp://{address}").predict(prompts)
    same = sum(map(str.__eq__, map(str, served), map(str, local.predict(prompts))))
    figures["Answers of the exported LoRA that equal ours, unquantized"] = f"{same} of {len(prompts)}"
    basis = shlex.split(bbt_ipt.export(None, scratch / "basis", format="gguf", model=CHAT_MODEL).splitlines()[-1])[3:]
    for kind in kinds:
        subprocess.run(
            ["llama-quantize", gguf, model := scratch / f"{kind}.gguf", kind], check=True, capture_output=True
        )
        with serving("-m", model, *basis) as address:
            began = time.process_time(), time.perf_counter()
            record = bbt_ipt.tune("questions", backend=f"llama.cpp://{address}", **_SEARCH).record
            ours, whole = time.process_time() - began[0], time.perf_counter() - began[1]
            searching = _seconds_an_answer(address, prompts[:_TIMED_ROWS], record["z"])
        with serving("-m", model) as address:
            bare = _seconds_an_answer(address, prompts[:_TIMED_ROWS], [])
        with serving("-m", model, "--lora", lora) as address:
            deployed = _seconds_an_answer(address, prompts[:_TIMED_ROWS], [1])
        figures |= {
            f"{kind}: the reward after a search on the server": f"{record['test_score']:.2f}",
            f"{kind}: that run's seconds, and the client's share": f"{whole:.0f}, {ours / whole:.1%}",
            f"{kind}: an answer's time against the bare server's, with the result's z": f"{searching / bare:.2f}×",
            f"{kind}: the same with the exported LoRA": f"{deployed / bare:.2f}×",
        }
        print(figures, flush=True)
    return figures


@click.command(help=__doc__)
@click.argument("gguf", type=Path)
@click.option("--kind", "kinds", multiple=True, default=["Q8_0", "Q4_0"])
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "llama-cpp.md")
def main(gguf: Path, kinds: list[str], results: Path) -> None:
    with TemporaryDirectory() as scratch:
        table = markdown_table(["", CHAT_MODEL], measure(gguf, kinds, Path(scratch)).items())
    files.write_text(results, f"{table}\n\n{processor()}, {torch.get_num_threads()} thread.\n")


if __name__ == "__main__":
    main()
