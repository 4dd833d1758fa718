"""An engineer's whole job on 120 intents: tuning, the probe beside it, out-of-scope rows, and the endpoint."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np
import psutil
from sklearn.metrics import roc_auc_score

import bbt_ipt
from bbt_ipt.core import files
from experiments.benchmarks.backends import running_server
from experiments.gym import GYM

_CLIENTS = 8
_COMMANDS = {"ist": ["ist", "--tune", "adapter"], "probe": ["baseline", "--method", "embedding-probe"]}


def _texts(path: Path, most: int) -> list[str]:
    texts = [row["input"] for row in bbt_ipt.inspect(path, rows=True)["rows"]]
    return [texts[number] for number in np.random.RandomState(0).permutation(len(texts))[:most]]


def tune(data: Path, command: list[str], out: Path, most: int) -> dict[str, Any]:
    """The whole command is timed, in a process of its own."""
    began = time.perf_counter()
    flags = [str(data / "train.csv"), "--test", str(data / "test.csv"), "--out", str(out), "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "bbt_ipt_cli", *command, *flags], capture_output=True, text=True, check=True
    )
    seconds, record, tuned = time.perf_counter() - began, json.loads(done.stdout), bbt_ipt.load(out)
    inside, outside = (
        tuned.predict_proba(_texts(data / name, most)).max(1) for name in ("test.csv", "out-of-scope.csv")
    )
    least = np.quantile(record["confidence_quantiles"], 0.05)
    return {
        "seconds": round(seconds),
        "said": next(line for line in done.stderr.splitlines() if line.startswith("Estimated")),
        "peak_memory_mb": record["cost"]["peak_memory_mb"],
        "score": record["test_score"],
        "ladder": record["ladder"],
        "auroc": roc_auc_score([1] * len(inside) + [0] * len(outside), np.append(inside, outside)),
        "declined_at_0.05": {"test": (inside < least).mean(), "out_of_scope": (outside < least).mean()},
    }


def throughput(run: Path, texts: list[str]) -> dict[str, Any]:
    tuned = bbt_ipt.load(run)
    tuned.predict(["warms up"])
    began = time.perf_counter()
    tuned.predict(texts)
    figures: dict[str, Any] = {"predict_rows_per_second": round(len(texts) / (time.perf_counter() - began), 1)}
    with (
        running_server(tuned.record["model"]["name"], "--run", str(run)) as (url, process),
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        client = httpx.Client(base_url=url, trust_env=False, timeout=600)
        client.post("/v1/predict", json={"texts": ["warms up"]})
        for size in (16, 4, 1):
            parts = [{"texts": [f"{own} {size}" for own in texts[n : n + size]]} for n in range(0, len(texts), size)]
            began = time.perf_counter()
            list(pool.map(lambda part: client.post("/v1/predict", json=part).raise_for_status(), parts))
            rate, memory = len(texts) / (time.perf_counter() - began), psutil.Process(process.pid).memory_info().rss
            figures[f"{size} texts a request"] = {"rows_per_second": round(rate, 1), "server_mb": round(memory / 1e6)}
    return figures


@click.command(help=__doc__)
@click.option("--data", type=Path, default=GYM / "large" / "clinc-120", help="With train, test and out-of-scope.csv.")
@click.option("--shots", "sizes", multiple=True, default=("16", "all"), show_default=True)
@click.option("--rows", default=1000, show_default=True, help="For the AUROC, of each kind; and half for the server.")
@click.option("--work", type=Path, default="runs/production", show_default=True)
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "production.json")
def main(data: Path, sizes: tuple[str, ...], rows: int, work: Path, results: Path) -> None:
    done = json.loads(results.read_text()) if results.is_file() else {}
    for shots in sizes:
        for name, command in _COMMANDS.items():
            if (key := f"{name}, {shots} shots") not in done:
                done[key] = tune(data, [*command, "--shots", shots], work / f"{name}-{shots}", rows)
                files.write_json(results, done)
    if "endpoint" not in done:
        done["endpoint"] = throughput(work / f"ist-{sizes[0]}", _texts(data / "test.csv", rows // 2))
        files.write_json(results, done)
    click.echo(results.read_text())


if __name__ == "__main__":
    main()
