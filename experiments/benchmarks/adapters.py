"""What one evaluation of an adapter costs. The engine's benchmark sets it beside a soft prompt's, on the same rows."""

import numpy as np

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.records import Inputs
from bbt_ipt.core.settings import ADAPTER_DIM
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.subspaces.adapter import AdapterSubspace
from experiments.benchmarks import workload


def evaluations_per_second(model: FrozenModel, inputs: Inputs, repeats: int) -> float:
    """For one generation of CMA-ES, with its decoding, once the rows' contexts exist."""
    backend = LocalBackend(model)
    generation = 4 + int(3 * np.log(ADAPTER_DIM))
    subspace = AdapterSubspace.random(model.info, backend.survey(inputs, None), dim=ADAPTER_DIM, seed=0)
    subspace = subspace.to(model.device)
    z = np.random.default_rng(0).standard_normal((generation, ADAPTER_DIM))
    backend.log_probs(subspace.decode(z), inputs)
    return (
        generation / workload.median_seconds({"": lambda: backend.log_probs(subspace.decode(z), inputs)}, repeats)[""]
    )
