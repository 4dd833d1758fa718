"""Black-box optimizers behind one ask/tell protocol. They know numpy and nothing of models."""

from bbt_ipt.optimizers.problem import Problem
from bbt_ipt.protocols import Optimizer


def make_optimizer(name: str, problem: Problem) -> Optimizer:
    # Imported late: pycma and Nevergrad each take seconds.
    if name == "cma":
        from bbt_ipt.optimizers.cmaes import CmaEs

        return CmaEs(problem)
    if name == "surrogate":
        from bbt_ipt.optimizers.surrogate import Surrogate

        return Surrogate(problem)
    from bbt_ipt.optimizers.nevergrad import Nevergrad

    return Nevergrad(name.removeprefix("ng:"), problem)
