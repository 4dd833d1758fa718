"""Evens out the gradients of weights that write to the embedding space.

A few directions of that space take nearly all of a prompt's gradient, whatever the task. Dividing by
the root of the gradients' covariance, as Shampoo does, lets the rest learn too.
"""

import torch
from torch import Tensor

_MEMORY = 0.99
_DAMPING = 0.02
_STEPS_BETWEEN_UPDATES = 10


class Whitener:
    def __init__(self, width: int, device: torch.device) -> None:
        self.state = {"covariance": torch.zeros(width, width, device=device), "root": torch.eye(width, device=device)}

    def observe(self, gradient: Tensor, step: int) -> None:
        covariance = self.state["covariance"]
        rows = torch.nn.functional.normalize(gradient.flatten(), dim=0).view(-1, len(covariance))
        covariance.addmm_(rows.T, rows, beta=_MEMORY)
        if step % _STEPS_BETWEEN_UPDATES == 0 and covariance.trace() > 0:
            values, vectors = torch.linalg.eigh(covariance.cpu().double())  # MPS has neither
            # Early on, few gradients have been seen, and the damping makes up for that.
            damped = values / values.mean() + _DAMPING + 2 / (step + 1)
            self.state["root"].copy_(((vectors * damped.rsqrt()) @ vectors.T).float())

    def __call__(self, gradient: Tensor) -> Tensor:
        root = self.state["root"]
        return (gradient.view(-1, len(root)) @ root).view_as(gradient)
