"""Teaches a random model a fixed answer under a memory cap that is below the size of its checkpoint.

The cap is a control group inside this process's own, so it needs Linux and the right to make one.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import click
import torch
import transformers

from bbt_ipt.api.planning import plan_call
from experiments.jobs import records
from experiments.jobs.records import Figures

_ANSWER = "Noted."
_ROWS = 8


def _save_random_model(folder: Path, layers: int) -> int:
    """Gives its bytes. They are dropped from the system's cache, which would otherwise hold them outside the cap."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(records.model_named("135M"))
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(tokenizer), num_hidden_layers=layers, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    os.sync()
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as weights:
            os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@contextmanager
def _group_with_cap(most_bytes: int) -> Iterator[Path]:
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path("/sys/fs/cgroup", controller, own[controller].lstrip("/"), "bbt-ipt-cap")
    group.mkdir()
    try:
        (group / limit).write_text(str(most_bytes))
        yield group
    finally:
        group.rmdir()


def _tune(folder: Path) -> Figures:
    rows = [{"prompt": f"Order {number}", "completion": _ANSWER} for number in range(_ROWS + 4)]
    options = {"model": str(folder), "system": "Be brief.", "kind": "generation", "budget": 4, "max_new_tokens": 5}
    tuned = plan_call(rows[:_ROWS], None, None, options, holds_out=False).run()
    answers = tuned.predict([row["prompt"] for row in rows[_ROWS:]])
    return {"right": 100 * fmean(answer == _ANSWER for answer in answers), **records.cost_of(tuned.record)}


def measure(folder: Path, layers: int, cap_mb: int) -> Figures:
    size = _save_random_model(folder, layers)
    # A new interpreter joins the group before it imports anything, so that all of its memory counts.
    with _group_with_cap(cap_mb * 10**6) as group:
        command = [sys.executable, "-m", "experiments.jobs.memory_cap", "--only-tune", "--work", str(folder)]
        joining = ["sh", "-c", 'echo 0 > "$0" && exec "$@"', str(group / "cgroup.procs"), *command]
        printed = subprocess.run(joining, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"checkpoint_mb": round(size / 1e6), **json.loads(printed)}


@click.command(help=__doc__)
@click.option("--layers", default=60)
@click.option("--cap-mb", default=1100)
@click.option("--work", type=Path, default=Path("runs/random-model"), help="For the checkpoint. It must be on a disk.")
@click.option("--only-tune", is_flag=True, hidden=True)
@click.option("--results", type=Path, default=records.RESULTS / "memory-cap.jsonl")
def main(layers: int, cap_mb: int, work: Path, only_tune: bool, results: Path) -> None:
    if only_tune:
        click.echo(json.dumps(_tune(work)))
    else:
        records.keep(results, {"layers": layers, "cap_mb": cap_mb}, partial(measure, work, layers, cap_mb))


if __name__ == "__main__":
    main()
