"""Where forward passes run. A backend is one file with a `connect(compute, model_name)`, and one row here."""

from typing import NamedTuple


class BackendRow(NamedTuple):
    connect: str
    """As "module:function". It is imported on first use, since some need an extra."""
    place: str | None = None
    """What a run records as `ran_on`. None is this process."""
    scores_only: bool = True
    """If so, methods that need gradients are refused."""


_HTTP = BackendRow("bbt_ipt.backends.http:connect", "server")
LOCAL, DASK = "local", "dask"

BACKENDS = {
    LOCAL: BackendRow("bbt_ipt.backends.local:connect", scores_only=False),
    "http": _HTTP,
    "https": _HTTP,
    DASK: BackendRow("bbt_ipt.backends.cluster:connect", "cluster", scores_only=False),
}
"""By the scheme of `--backend`."""
