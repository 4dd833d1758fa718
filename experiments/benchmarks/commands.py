"""Times whole commands, each in a process of its own: against an earlier release, and against merely starting up."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
import torch

from bbt_ipt.core import files
from bbt_ipt.core.settings import DEFAULT_MODEL
from experiments.benchmarks import workload
from experiments.gym import GYM

ROOT = Path(__file__).parents[2]
_LOADING = f"""import torch, transformers
transformers.AutoTokenizer.from_pretrained({DEFAULT_MODEL!r})
transformers.AutoModelForSeq2SeqLM.from_pretrained({DEFAULT_MODEL!r})"""
_CLI, _FIRST = ("-m", "bbt_ipt_cli"), ("ist", "--optimizer", "cma", "--json")


def timed(arguments: tuple[str, ...], folder: Path, code: Path = ROOT) -> tuple[float, str]:
    environment = os.environ | {
        "PYTHONPATH": f"{code}{os.pathsep}{code / 'cli'}",
        "BBT_IPT_CACHE": str(folder / "kept"),
    }
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments],
        input="Where is my parcel?\n",
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return round(time.perf_counter() - began, 2), done.stdout


def searched(flags: tuple[str, ...], folder: Path, code: Path = ROOT) -> dict[str, Any]:
    seconds, printed = timed((*_CLI, *_FIRST, *flags), folder, code)
    record = json.loads(printed)
    scores = {key: record.get(key) for key in ("start_dev_score", "dev_score", "start_score", "test_score", "ladder")}
    return {"seconds": seconds, "peak_memory_mb": record["cost"]["peak_memory_mb"], **scores}


@click.command(help=__doc__)
@click.option("--release", default="14656f2", show_default=True, help="The commit to time the first command of.")
@click.option("--msf", is_flag=True, help="Time msf --tune adapter on the quick split instead.")
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "commands.json")
def main(release: str, msf: bool, results: Path) -> None:
    done = json.loads(results.read_text()) if results.is_file() else {}
    done["hardware"] = workload.hardware(torch.device("cpu"))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if msf:
            flags = ("msf", str(GYM / "tasks"), "--split", str(GYM / "splits/quick.json"), "--tune", "adapter")
            done["msf --tune adapter"] = {"seconds": timed((*_CLI, *flags), folder)[0]}
        else:
            done |= _searches_and_predictions(release, folder)
    files.write_json(results, done)
    click.echo(results.read_text())


def _searches_and_predictions(release: str, folder: Path) -> dict[str, Any]:
    subprocess.run(["git", "archive", "-o", folder / "release.tar", release], cwd=ROOT, check=True)
    (folder / "release").mkdir()
    subprocess.run(["tar", "-xf", "../release.tar"], cwd=folder / "release", check=True)
    timed(("-c", _LOADING), folder)  # so that no command is the first to read the files
    starts = {"importing and loading": ("-c", _LOADING), "predict": (*_CLI, "predict", "first")}
    return {
        release: searched((), folder, folder / "release"),
        "today": searched(("--out", "first"), folder),
        "--tune prompt": searched(("--tune", "prompt"), folder),
        **{name: {"seconds": median(timed(own, folder)[0] for _ in range(3))} for name, own in starts.items()},
    }


if __name__ == "__main__":
    main()
