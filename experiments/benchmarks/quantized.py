"""Quality and peak memory of a search on a quantized model, beside the full model and beside gradient methods."""

import json
import subprocess
import sys
from pathlib import Path

import click

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from experiments.gym import GYM

_SEARCH = ("ist", "--tune", "adapter")
ARMS = {
    "search, float32": _SEARCH,
    "search, int8": (*_SEARCH, "--quantize", "int8"),
    "search, int4": (*_SEARCH, "--quantize", "int4"),
    "prompt tuning, float32": ("baseline", "--method", "prompt-tuning", "--learning-rate", "0.1"),
    "LoRA, float32": ("baseline", "--method", "lora"),
}
_INTERPRETER = """import psutil, torch, transformers, bbt_ipt.runner.execution
transformers.T5ForConditionalGeneration
print(psutil.Process().memory_info().rss / 1e6)"""


def _python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


@click.command(help=__doc__)
@click.option("--model", default="google/flan-t5-large", show_default=True)
@click.option("--task", default=str(GYM / "tasks" / "ethos-disability"))
@click.option("--steps", default=10, show_default=True, help="Of the gradient methods.")
@click.option("--work", type=Path, default="runs/quantized", show_default=True)
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "quantized.md")
def main(model: str, task: str, steps: int, work: Path, results: Path) -> None:
    interpreter, rows = float(_python("-c", _INTERPRETER)), []
    for name, command in ARMS.items():
        flags = ["--model", model, "--no-readout", "--max-tokens", "64", "--test-rows", "100"]
        flags += ["--out", str(work / name), "--resume", "--json"]
        flags += ["--steps", str(steps)] * (command[0] == "baseline")
        record = json.loads(_python("-m", "bbt_ipt_cli", *command, task, *flags))
        scores, cost = (f"{record['ladder'][rung]:.1f}" for rung in ("untuned", "tuned")), record["cost"]
        rows.append([name, *scores, f"{cost['peak_memory_mb'] - interpreter:,.0f}", f"{cost['seconds']:.0f}"])
        table = markdown_table(["Method", "Untuned", "Tuned", "Peak MB", "Seconds"], rows)
        about = f"{model} on {Path(task).name}, seed 0, {steps} gradient steps."
        about += f" Memory leaves out the interpreter's {interpreter:.0f} MB."
        files.write_text(results, f"{about}\n\n{table}\n")
    click.echo(results.read_text())


if __name__ == "__main__":
    main()
