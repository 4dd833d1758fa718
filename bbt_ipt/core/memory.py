"""The peak memory of one run, in a process that may have done others before."""

import ctypes
import gc
import sys
import threading
from pathlib import Path
from typing import Self

import psutil
import torch

_SECONDS_BETWEEN_SAMPLES = 0.02


_GROUP_LIMITS = (("", "memory.max"), ("memory", "memory.limit_in_bytes"))


def own_bytes() -> int:
    """What is resident and belongs to no file. Where the system doesn't say, it is all that is resident."""
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def most_bytes() -> int:
    """What this process could have: the free memory, or the limit of its container."""
    limits = [psutil.virtual_memory().available + own_bytes()]
    listing = Path("/proc/self/cgroup")
    groups = dict(line.split(":", 2)[1:] for line in listing.read_text().splitlines()) if listing.is_file() else {}
    for controller, name in _GROUP_LIMITS:
        root = Path("/sys/fs/cgroup", controller)
        for path in (root / name, root / groups.get(controller, "").lstrip("/") / name):
            written = path.read_text().strip() if path.is_file() else ""
            limits += [int(written)] if written.isdigit() else []
    return min(limits)


class PeakMemory:
    """Resident memory is sampled, because the system's own high-water mark never goes down."""

    def __enter__(self) -> Self:
        gc.collect()
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # or what an earlier run freed would still count as resident
        if torch.cuda.is_initialized():
            for device in range(torch.cuda.device_count()):
                torch.cuda.reset_peak_memory_stats(device)
        self._peak = 0
        self._own_peak = 0
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._stop.wait(_SECONDS_BETWEEN_SAMPLES):
            self._note()

    def _note(self) -> None:
        self._peak = max(self._peak, psutil.Process().memory_info().rss)
        self._own_peak = max(self._own_peak, own_bytes())

    def own_megabytes(self) -> float:
        """The process's peak without mapped files."""
        self._note()
        return round(self._own_peak / 1e6, 1)

    def megabytes(self) -> float:
        """The GPU's peak if one was used, or else the process's."""
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        on_gpu = sum(torch.cuda.max_memory_allocated(device) for device in devices)
        self._note()
        return round((on_gpu or self._peak) / 1e6, 1)
