"""bbt-ipt predict, export and serve"""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt_cli import console, options


@click.command()
@click.argument("run")
@click.argument("file", default="-")
@click.option("--out", type=options.PATH, metavar="FILE", help="Write .csv, .tsv, .jsonl or .json, not stdout.")
@click.option("--top-k", type=int, metavar="N", help='Add "top", the N likeliest labels with their probabilities.')
@click.option(
    "--abstain", type=float, metavar="RATE", help="Give null for the least sure rows: this share of ordinary ones."
)
@options.text_column
@options.no_header
@options.encoding
@options.answering
@options.placement
def predict(run: str, file: str, out: Path | None, **flags: Any) -> None:
    """Predict for every row of FILE, or for each line of stdin.

    RUN is a run folder, an exported adapter or a hub repository. Prints JSON Lines: each row with "prediction".
    """
    of_predicting = {name: flags.pop(name) for name in ("top_k", "abstain", "text_columns", "header", "encoding")}
    with closing(bbt_ipt.load(run, **options.given(flags))) as tuned:
        rows = tuned.predict_file(file, **options.given(of_predicting))
        if out:
            rows.write(out)
            click.echo(f"Wrote {out}", err=True)
        else:
            for line in rows.json_lines():
                console.write(line.encode())


@click.command()
@click.argument("run", metavar="RUN|SUBSPACE", required=False)
@click.option("--format", "form", type=click.Choice(["peft", "merged", "gguf"]), default="peft", show_default=True)
@click.option("--out", type=options.PATH, metavar="PATH", required=True, help="A new folder; for a run's gguf, a file.")
@click.option("--test", metavar="FILE", help="Rows for the card's scores, if the run's own have moved.")
@options.model
def export(run: str | None, form: str, out: Path, test: str | None, model: str | None) -> None:
    """Write a run as a PEFT adapter, a merged model or a GGUF LoRA.

    A SUBSPACE, or --model alone for the one shipped for it, is written as GGUF LoRAs for --backend llama.cpp://.
    """
    console.write(bbt_ipt.export(run, out, format=form, model=model, test=test))


@click.command()
@click.option("--run", metavar="RUN", help="Serve this run's labels or answers.")
@options.hardware
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs a token in BBT_IPT_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--max-body-mb", type=click.FloatRange(0.01, 90), help="Size of a request.  [default: 32]")
@click.option("--max-population", type=click.IntRange(1), help="Prompts in a request.  [default: 64]")
@click.option("--max-rows", type=click.IntRange(1), help="Rows in a request.  [default: 512]")
@click.option("--max-queue", type=click.IntRange(1), help="Requests running or waiting.  [default: 16]")
def serve(max_body_mb: float | None, max_population: int, max_rows: int, max_queue: int, **flags: Any) -> None:
    """Serve a run over HTTP; or without --run, a frozen model's scores for --backend.

    Every run answers POST /v1/predict. One that writes text also speaks OpenAI's protocol, at /v1/chat/completions.
    """
    body_bytes = max_body_mb and int(max_body_mb * 1e6)
    limits = {"body_bytes": body_bytes, "population": max_population, "rows": max_rows, "queue": max_queue}
    bbt_ipt.serve(limits=options.given(limits), **options.given(flags))
