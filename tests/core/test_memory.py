"""Measuring memory."""

import numpy as np

from bbt_ipt.core.memory import PeakMemory


def test_peak_memory_is_each_runs_own():
    with PeakMemory() as first:
        ballast = np.ones(400_000_000 // 8)
        peak = first.megabytes()
    del ballast
    with PeakMemory() as second:
        assert second.megabytes() < peak - 300
