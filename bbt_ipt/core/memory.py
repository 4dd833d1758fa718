"""The peak memory of one run, in a process that may have done others before."""

import ctypes
import gc
import sys
import threading
from typing import Self

import psutil
import torch

_SECONDS_BETWEEN_SAMPLES = 0.02


class PeakMemory:
    """Resident memory is sampled, because the system's own high-water mark never goes down."""

    def __enter__(self) -> Self:
        gc.collect()
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # or what an earlier run freed would still count as resident
        if torch.cuda.is_initialized():
            for device in range(torch.cuda.device_count()):
                torch.cuda.reset_peak_memory_stats(device)
        self._process, self._peak, self._stop = psutil.Process(), 0, threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._stop.wait(_SECONDS_BETWEEN_SAMPLES):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def megabytes(self) -> float:
        """The GPU's peak if one was used, or else the process's."""
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        on_gpu = sum(torch.cuda.max_memory_allocated(device) for device in devices)
        return round((on_gpu or max(self._peak, self._process.memory_info().rss)) / 1e6, 1)
