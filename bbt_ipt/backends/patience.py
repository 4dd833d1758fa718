"""How long to wait for a server or a cluster that has gone away."""

import os

from bbt_ipt.core.errors import BbtIptError

_VARIABLE = "BBT_IPT_PATIENCE"


def patience() -> float:
    try:
        return float(os.environ.get(_VARIABLE, "60"))
    except ValueError as error:
        raise BbtIptError(f"{_VARIABLE} must be a number of seconds.") from error
