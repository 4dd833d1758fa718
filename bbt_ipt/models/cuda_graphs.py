"""Replays a scoring pass as one CUDA graph, which removes the cost of launching its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


class GraphedCall:
    """`function` must take prompts of one shape, and neither read from nor copy to the host."""

    def __init__(self, function: Callable[[Tensor], Tensor], prompts: Tensor) -> None:
        self._prompts = prompts.clone()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(prompts.device):
            # Libraries set themselves up on first use, which a capture forbids.
            warm_up = torch.cuda.Stream()
            warm_up.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warm_up):
                function(self._prompts)
            torch.cuda.current_stream().wait_stream(warm_up)
            with torch.cuda.graph(self._graph):
                self._scores = function(self._prompts)

    def __call__(self, prompts: Tensor) -> Tensor:
        self._prompts.copy_(prompts)
        self._graph.replay()
        return self._scores.clone()
