"""Times whole commands, each in a process of its own: the README's three jobs, and long labels beside a release."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import torch

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from experiments.benchmarks import workload
from experiments.gym import GYM

ROOT = Path(__file__).parents[2]
JOBS = (
    "ist support-tickets",
    "ist orders",
    "ist questions --reward json --reward max-words=20 --max-new-tokens 48",
)
LONG_LABELS = ("clinc-auto_and_commute", "glue-qnli")
"""The unseen classification tasks whose labels have several tokens."""
_FIGURES = ["Seconds", "Of those, in the run", "Peak MB", "Score"]


def timed(arguments: list[str], code: Path = ROOT) -> list[str]:
    with TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{code / 'cli'}", "BBT_IPT_CACHE": folder}
        command, began = [sys.executable, "-m", "bbt_ipt_cli", *arguments, "--out", "run"], time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True)
        seconds, record = time.perf_counter() - began, json.loads(Path(folder, "run/run.json").read_text())
    cost = record["cost"]
    return [f"{seconds:.0f}", f"{cost['seconds']:.1f}", f"{cost['peak_memory_mb']:,.0f}", f"{record['test_score']:.1f}"]


def long_labels(release: str) -> list[list[str]]:
    with TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", release], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x"], cwd=old, input=archive, check=True)
        flags = ["--tune", "adapter", "--test-rows", "250"]
        return [
            [task, name, *timed(["ist", str((GYM / "tasks" / task).resolve()), *flags], code)]
            for task in LONG_LABELS
            for name, code in ((release, Path(old)), ("This checkout", ROOT))
        ]


@click.command(help=__doc__)
@click.option("--release", default="14656f2", show_default=True, help="The commit to set long labels beside.")
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "commands.md")
def main(release: str, results: Path) -> None:
    parts = [
        f"# Whole commands\n\n{workload.hardware(torch.device('cpu'))}.",
        markdown_table(["Command", *_FIGURES], [[f"bbt-ipt {job}", *timed(shlex.split(job))] for job in JOBS]),
        markdown_table(["Task", "Code", *_FIGURES], long_labels(release)),
    ]
    files.write_text(results, "\n\n".join(parts) + "\n")
    click.echo(results.read_text())


if __name__ == "__main__":
    main()
