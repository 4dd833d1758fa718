"""Black-box optimizers. They know numpy and nothing of models. Each is one file and one row here."""

_NEVERGRAD = ("CMA", "DiagonalCMA", "TwoPointsDE", "OnePlusOne", "TBPSA", "RandomSearch")

OPTIMIZERS = {
    "surrogate": "bbt_ipt.optimizers.surrogate:Surrogate",
    "cma": "bbt_ipt.optimizers.cmaes:CmaEs",
    **{f"ng:{name}": "bbt_ipt.optimizers.nevergrad:Nevergrad" for name in _NEVERGRAD},
}
"""As "module:class". They are imported on first use, since pycma and Nevergrad each take seconds."""
