"""Whether bfloat16's rounding hides what the surrogate's probes measure, with real weights on held-out tasks."""

from pathlib import Path

import click
import numpy as np
from scipy.stats import spearmanr

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import DEFAULT_SUBSPACE
from bbt_ipt.measures.losses import without_bias
from bbt_ipt.optimizers.surrogate import PROBE_DISTANCE
from bbt_ipt.store.subspaces import load_subspace
from experiments.choosing import validation
from experiments.gym import GYM

# Few, because a CPU without bfloat16 instructions is about seven times slower in it.
_PROBES = 12
_ROWS = 10


def rounding_share(exact: np.ndarray, rounded: np.ndarray) -> float:
    """Scores [centre and probes, N, C] -> the error in what the probes change, as a share of that change."""
    margins = (without_bias(scores - scores.mean(-1, keepdims=True)) for scores in (exact, rounded))
    change, seen = (own[1:] - own[0] for own in margins)
    return float(np.linalg.norm(seen - change) / np.linalg.norm(change))


@click.command(help=__doc__)
@click.option("--subspace", "subspace_name", default=DEFAULT_SUBSPACE)
@click.option("--gym", type=click.Path(path_type=Path), default=GYM)
def main(subspace_name: str, gym: Path) -> None:
    subspace = load_subspace(subspace_name)
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((subspace.dim, _PROBES)))[0].T
    prompts = subspace.decode(np.vstack([np.zeros(subspace.dim), PROBE_DISTANCE * directions]))
    computes = [Compute(subspace.model.name, dtype=dtype) for dtype in ("float32", "bfloat16")]
    table = []
    for case in validation.FIRST_CASES:
        evaluators = [validation.evaluator_for(case, gym, compute) for compute in computes]
        rows = np.random.default_rng(0).permutation(len(evaluators[0].train))[:_ROWS]
        losses, scores = zip(
            *(evaluator.evaluate(prompts, evaluator.train.take(rows)) for evaluator in evaluators), strict=True
        )
        table.append([case, f"{spearmanr(*losses)[0]:.2f}", f"{rounding_share(*scores):.0%}"])
    click.echo(
        markdown_table(["Task", "Rank agreement of the losses", "Rounding, as a share of a probe's effect"], table)
    )


if __name__ == "__main__":
    main()
