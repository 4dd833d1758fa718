"""Each method's estimate against the time that it then takes, on the sample task; and the readout's fit at size."""

import json
import time

import click
import numpy as np

import bbt_ipt
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.heads.readout import SENTENCE, STATE, Readout
from bbt_ipt.tuning.methods import baseline_names

_SMALL: dict = {"shots": 4, "test_rows": 30}
JOBS: dict[str, dict] = {
    **{name: {"method": name} for name in ("zero-shot", "calibrated", "embedding-probe", "readout", "in-context")},
    **{name: {"method": name, "steps": 6} for name in ("prompt-tuning", "lora", "mezo", "fine-tuning", "setfit")},
    "bbt": {"method": "bbt", "budget": 42},
    **{f"{name}, prompt": {"method": name, "tune": "prompt", "budget": 30} for name in ("surrogate", "adam")},
    **{f"{name}, adapter": {"method": name, "tune": "adapter"} for name in ("surrogate", "cma", "adam")},
}


def fit_at_size(rows: int = 12_000, labels: int = 120) -> dict[str, float]:
    generator, targets = np.random.default_rng(0), np.arange(rows) % labels
    widths = {STATE: 512, SENTENCE: 384}
    features = {
        name: generator.standard_normal((rows, width)) + 0.3 * generator.standard_normal((labels, width))[targets]
        for name, width in widths.items()
    }
    with PeakMemory() as memory:
        began = time.perf_counter()
        Readout.fit(features, targets, labels=labels)
    return {"seconds": round(time.perf_counter() - began, 1), "peak_memory_mb": memory.megabytes()}


@click.command(help=__doc__)
def main() -> None:
    figures = {"the readout on 12,000 rows and 120 labels": fit_at_size()}
    for name, own in JOBS.items():
        options: dict = own | _SMALL
        estimated = bbt_ipt.estimate(**options)["seconds"]
        run = bbt_ipt.baseline if options["method"] in baseline_names() else bbt_ipt.tune
        figures[name] = {"estimated": estimated, "seconds": run(**options).record["cost"]["seconds"]}
    click.echo(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
