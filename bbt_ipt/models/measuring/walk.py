"""Takes all the rows through one layer before the next, so only that layer's weights need be in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.measuring.batches import lay_out
from bbt_ipt.models.measuring.outlet import Outlet, sizes_of
from bbt_ipt.models.measuring.shelf import Shelf
from bbt_ipt.models.paths.unrolled import UnrolledPath
from bbt_ipt.models.places import Place, hooked


class Walk:
    def __init__(self, model: FrozenModel, rows: Sequence[Encoded], candidate: Adaptation, shelf: Shelf) -> None:
        self.model = model
        self.rows = rows
        self.shelf = shelf
        self._candidate = candidate
        self._batches, self.spots, self.shared = lay_out(model, rows)
        self.numbers = range(len(self._batches))
        self.layer = 0
        """The next one to run."""
        with self._acting():
            for number, batch in enumerate(self._batches):
                self._keep(number, batch.enter())

    def states(self, number: int) -> Tensor:
        """The residual stream of that batch."""
        return self.shelf[self, "states", number]

    def final_states(self, number: int) -> Tensor:
        """What the head reads, once every layer has run."""
        return self._batches[number].leave(self.states(number))

    def answer_places(self, row: int) -> list[int]:
        """Those at which the tokens of the row's answer are predicted."""
        return self.spots[row].places[-len(self.rows[row].answers[0]) :]

    def advance_to(self, layer: int) -> None:
        with self._acting():
            while self.layer < layer:
                for number in self.numbers:
                    self._keep(number, self._run(number))
                self.layer += 1

    def mark(self) -> int:
        """Remembers this point, for `go_back`."""
        for number in self.numbers:
            self.shelf[self, "marked", number] = self.states(number)
        return self.layer

    def go_back(self, marked: int) -> None:
        for number in self.numbers:
            self._keep(number, self.shelf[self, "marked", number])
            self.shelf.discard((self, "marked", number))
        self.layer = marked

    def try_layer(self, place: Place) -> Outlet:
        """Runs the place's layer without going on, and keeps what a fit needs: `read`, `written_sizes` and `tried`."""
        self.advance_to(place.layer)

        def watch(_: str, x: Tensor, output: Tensor) -> None:
            self.shelf[self, "read", number] = x.reshape(-1, x.shape[-1]).float()
            self.shelf[self, "sizes", number] = sizes_of(output)

        with self._acting(), hooked({"": place}, watch):
            for number in self.numbers:
                self.shelf[self, "tried", number] = self._run(number)
        return Outlet() if isinstance(self.model.path, UnrolledPath) else self._probe(place)

    def read(self, number: int) -> Tensor:
        """The place's inputs."""
        return self.shelf[self, "read", number]

    def written_sizes(self, number: int) -> Tensor:
        """The root mean square of the place's output, for each token."""
        return self.shelf[self, "sizes", number]

    def tried(self, number: int) -> Tensor:
        """The residual stream after the layer."""
        return self.shelf[self, "tried", number]

    def go_on_with(self, place: Place, outlet: Outlet, down: Tensor, up: Tensor) -> None:
        """Passes the layer that was tried, with this LoRA at its place."""
        for number in self.numbers:
            change = F.linear(F.linear(self.read(number), down), up)
            if outlet.adds_plainly:
                tried = self.tried(number)
                self._keep(number, tried + change.to(tried))
            else:
                self._keep(number, self._run_changed(number, place, change))
            for name in ("read", "sizes", "tried"):
                self.shelf.discard((self, name, number))
        self.layer += 1

    def _probe(self, place: Place) -> Outlet:
        number = self.numbers[-1]
        sizes = self.written_sizes(number)
        tried = self.tried(number)
        nudge = Outlet.nudge(sizes, place.outputs)
        moved = self._run_changed(number, place, nudge).float() - tried.float()
        return Outlet.seen(nudge, moved.to(nudge.device), sizes)

    def _run_changed(self, number: int, place: Place, change: Tensor) -> Tensor:
        def add(_: str, x: Tensor, output: Tensor) -> Tensor:
            return output + change.view(output.shape).to(output)

        with self._acting(), hooked({"": place}, add):
            return self._run(number)

    def _run(self, number: int) -> Tensor:
        # Some layers add to their input in place.
        return self._batches[number].run(self.states(number).clone(), self.layer)

    def _keep(self, number: int, states: Tensor) -> None:
        self.shelf[self, "states", number] = states

    @contextmanager
    def _acting(self) -> Iterator[None]:
        with self.model.evaluating(), self.model.acting(self._candidate), torch.no_grad():
            yield
