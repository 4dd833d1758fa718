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
            # The default stream for captures belongs to the first GPU.
            stream = torch.cuda.Stream()
            # Libraries set themselves up on first use, which a capture forbids.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(self._prompts)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self._graph, stream=stream):
                self._scores = function(self._prompts)

    def __call__(self, prompts: Tensor) -> Tensor:
        self._prompts.copy_(prompts)
        with torch.cuda.device(prompts.device):
            self._graph.replay()
        return self._scores.clone()
