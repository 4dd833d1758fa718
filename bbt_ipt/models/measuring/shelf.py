"""Tensors that wait between two passes over the rows."""

from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import torch
from torch import Tensor


class Shelf:
    """What does not fit into `most_bytes` goes to temporary files, so memory does not grow with the rows."""

    def __init__(self, most_bytes: int) -> None:
        self._free_bytes = most_bytes
        self._at_hand: dict[Hashable, Tensor] = {}
        self._on_disk: dict[Hashable, tuple[Path, torch.device, torch.dtype]] = {}
        self._cleanup = ExitStack()
        self._folder: Path | None = None
        self._files_written = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._at_hand.clear()
        self._cleanup.close()

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        self.discard(key)
        if tensor.nbytes <= self._free_bytes:
            self._free_bytes -= tensor.nbytes
            self._at_hand[key] = tensor
            return
        if self._folder is None:
            self._folder = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="bbt-ipt-")))
        self._files_written += 1
        path = self._folder / f"{self._files_written}.npy"
        np.save(path, tensor.float().cpu().numpy())
        self._on_disk[key] = path, tensor.device, tensor.dtype

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self._at_hand:
            return self._at_hand[key]
        path, device, dtype = self._on_disk[key]
        return torch.from_numpy(np.load(path)).to(device, dtype)

    def discard(self, key: Hashable) -> None:
        if key in self._at_hand:
            self._free_bytes += self._at_hand.pop(key).nbytes
        elif key in self._on_disk:
            self._on_disk.pop(key)[0].unlink()
