"""Ridge regression of low rank, on samples that come in parts. Its memory does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bbt_ipt.models.products import product

_STRENGTHS = (0.03, 0.1, 0.3)
"""Of a sample's mean square. Stronger ones foretell states better, and give worse answers."""
_USUAL_STRENGTH = 0.3
_SAMPLES_TO_CHOOSE_ON = 768
_FOLDS = 4
_SHARE_TO_KEEP = 0.97
"""Of the fit's sum of squares. The rank is the least that holds as much."""
_SKETCH_PER_RANK = 3
_LARGEST_INPUT = 10
"""In usual sizes. The first token's activations can be a thousand times the others'."""
_BLOCK = 512


class Samples(NamedTuple):
    inputs: Tensor
    wanted: Tensor
    weights: Tensor
    """[samples, 1]"""
    rows: Tensor
    """The row that each is from, or -1 for the tokens that all rows share."""


Parts = Callable[[], Iterable[Samples]]


def solvable(matrix: Tensor) -> Tensor:
    """A Mac's GPU lacks most of linear algebra."""
    return matrix.cpu() if matrix.is_mps else matrix


class Ridge:
    """Fits one layer after another."""

    def __init__(self, most_rank: int) -> None:
        self._most_rank = most_rank
        self._errors = torch.zeros(len(_STRENGTHS))
        """Each strength's, on rows that were left out, over the layers so far."""

    def fit(self, parts: Parts) -> tuple[Tensor, Tensor]:
        """down [rank, inputs] and up [outputs, rank]."""
        scale, size, count = _scales(parts)
        span = _main_directions(parts, _SKETCH_PER_RANK * self._most_rank)

        def scaled() -> Iterator[Samples]:
            for inputs, wanted, weights, rows in parts():
                inputs = inputs * scale
                inputs *= weights * (_LARGEST_INPUT * size.sqrt() / inputs.norm(dim=1, keepdim=True)).clamp(max=1)
                yield Samples(inputs, (wanted * weights) @ span, weights, rows)

        ridge = self._strength(scaled(), size) * size + 1e-9
        solve = _solve_by_samples if count < len(scale) else _solve_by_inputs
        weights = solve(scaled(), ridge)
        kept = self._main_outputs(scaled(), weights)
        return (weights @ kept).T * scale, span @ kept

    def _strength(self, parts: Iterable[Samples], size: Tensor) -> float:
        """The one that best foretells rows that the fit has not seen."""
        inputs, wanted, _, rows = _first_samples(parts, _SAMPLES_TO_CHOOSE_ON)
        is_left_out = rows % _FOLDS == 0
        if len(rows.unique()) < 2 * _FOLDS or not is_left_out.any() or is_left_out.all():
            return _USUAL_STRENGTH
        known = inputs[~is_left_out]
        new = inputs[is_left_out]
        gram = product(known, known)
        across = product(new, known)
        errors = []
        for strength in _STRENGTHS:
            solved = _solved(gram.clone(), strength * size + 1e-9, wanted[~is_left_out])
            errors.append((across @ solved - wanted[is_left_out]).square().sum())
        self._errors = self._errors / 2 + (torch.stack(errors) / min(errors)).nan_to_num(1.0).cpu()
        return _STRENGTHS[int(self._errors.argmin())]

    def _main_outputs(self, parts: Iterable[Samples], weights: Tensor) -> Tensor:
        spread = weights.new_zeros(weights.shape[1], weights.shape[1])
        for part in parts:
            fitted = part.inputs @ weights
            spread += fitted.T @ fitted
        sizes, directions = torch.linalg.eigh(solvable(spread.nan_to_num()))
        dropped = int((sizes.clamp(min=0).cumsum(0) <= (1 - _SHARE_TO_KEEP) * sizes.sum()).sum())
        rank = max(1, min(self._most_rank, len(sizes) - dropped))
        return directions[:, -rank:].to(weights.device)


def _scales(parts: Parts) -> tuple[Tensor, Tensor, int]:
    """A factor for each input, or a few large ones would decide; a sample's mean square after that; and the samples."""
    sums = []
    own_count = 0
    count = 0
    for part in parts():
        unshared = part.inputs[part.rows >= 0]
        sums.append(unshared.square().sum(0))
        own_count += len(unshared)
        count += len(part.inputs)
    squares = torch.stack(sums).sum(0) / own_count
    scale = (squares + 0.1 * squares.mean() + 1e-12).rsqrt()
    return scale, (squares * scale.square()).sum(), count


def _main_directions(parts: Parts, most: int) -> Tensor:
    """[outputs, most], by subspace iteration. Solving for these alone is several times quicker."""
    weighted = ((part.wanted * part.weights).T.contiguous() for part in parts())
    spread = torch.as_tensor(sum(product(wanted, wanted) for wanted in weighted)).nan_to_num()
    span = torch.randn(len(spread), min(most, len(spread)), generator=torch.Generator().manual_seed(0)).to(spread)
    for _ in range(3):
        span = torch.linalg.qr(solvable(spread @ span)).Q.to(spread.device)
    return span


def _first_samples(parts: Iterable[Samples], most: int) -> Samples:
    taken: list[Samples] = []
    for part in parts:
        is_own = part.rows >= 0
        taken.append(Samples(*(field[is_own][:most] for field in part)))
        most -= len(taken[-1].rows)
        if most <= 0:
            break
    return Samples(*map(torch.cat, zip(*taken, strict=True)))


def _add_gram(gram: Tensor, vectors: Tensor) -> None:
    """Only the lower triangle, which is all that Cholesky's method reads."""
    for first in range(0, len(vectors), _BLOCK):
        stop = first + _BLOCK
        gram[first:stop, :stop] += product(vectors[first:stop], vectors[:stop])


def _solved(gram: Tensor, ridge: Tensor, right: Tensor) -> Tensor:
    gram.diagonal().add_(ridge)
    lower = torch.linalg.cholesky_ex(solvable(gram)).L
    halfway = torch.linalg.solve_triangular(lower, solvable(right), upper=False)
    return torch.linalg.solve_triangular(lower.T, halfway, upper=True).to(right.device)


def _solve_by_samples(parts: Iterable[Samples], ridge: Tensor) -> Tensor:
    """The dual form, for fewer samples than inputs."""
    inputs, wanted, _, _ = map(torch.cat, zip(*parts, strict=True))
    gram = inputs.new_zeros(len(inputs), len(inputs))
    _add_gram(gram, inputs)
    return inputs.T @ _solved(gram, ridge, wanted)


def _solve_by_inputs(parts: Iterable[Samples], ridge: Tensor) -> Tensor:
    """Each part is added to the normal equations, and forgotten."""
    gram = right = None
    for inputs, wanted, _, _ in parts:
        if gram is None or right is None:
            gram = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
            right = inputs.new_zeros(inputs.shape[1], wanted.shape[1])
        _add_gram(gram, inputs.T.contiguous())
        right += inputs.T @ wanted
    assert gram is not None and right is not None
    return _solved(gram, ridge, right)
