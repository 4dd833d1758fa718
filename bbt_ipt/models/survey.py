"""What flows through the places where adapters go. A random subspace takes its scale from this."""

from collections import defaultdict

import torch
from torch import Tensor

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adapters, Basis
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.places import top_places


def idle_adapter(model: FrozenModel, layers: int | None) -> Adapters:
    """One that changes nothing, at every place of the top layers."""
    places = model.adapters.places
    down = {name: torch.zeros(1, places[name].inputs) for name in top_places(places, layers)}
    return Adapters.zeros(Basis(down, {name: torch.zeros(places[name].outputs, 1) for name in down}))


@torch.inference_mode()
def survey(model: FrozenModel, inputs: Inputs, layers: int | None) -> files.Arrays:
    """For each place, "mean/NAME" is its mean input, and "sizes/NAME" is three numbers.

    They are its number of outputs, and the root mean squares of its input, less that mean, and of its output.
    """
    idle = idle_adapter(model, layers)
    seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def watch(name: str, x: Tensor, output: Tensor) -> None:
        seen[name].append((x.flatten(0, -2).float(), output.flatten(0, -2).float().square().mean(-1)))

    with model.adapters.watched(watch):
        model.log_probs(idle, inputs)
    arrays: files.Arrays = {}
    for name, place in model.adapters.places_of(idle.basis).items():
        x, squares = (torch.cat(parts).cpu() for parts in zip(*seen[name], strict=True))
        sizes = torch.tensor([place.outputs, x.var(0, correction=0).mean().sqrt(), squares.mean().sqrt()])
        arrays |= {f"mean/{name}": x.mean(0).numpy(), f"sizes/{name}": sizes.numpy()}
    return arrays
