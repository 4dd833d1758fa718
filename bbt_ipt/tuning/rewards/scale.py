"""Puts every reward on a scale from about 0 to 1, so that its own unit and offset decide nothing."""

import numpy as np

_DECIMALS = 6
"""Rounding must not tell a reward from its multiple, or ties would fall otherwise."""


class Scale:
    """A built-in reward has that scale already. Another's unit is its spread when it first differs among candidates.

    The unit then stays, so that all losses of a search can be compared. Until then, no candidate has gained anything.
    """

    def __init__(self, are_built_in: np.ndarray) -> None:
        self._are_built_in = are_built_in
        self._zero = np.where(are_built_in, 0.0, np.nan)
        self._unit = np.where(are_built_in, 1.0, np.nan)
        self._values: list[set[float]] = [set() for _ in are_built_in]

    def see(self, values: np.ndarray, are_untuned: bool = False) -> None:
        """`values` is [..., rewards]. The untuned model's alone may span only a small part of the range."""
        for reward, given in enumerate(values.reshape(-1, len(self._unit)).T):
            seen = self._values[reward]
            seen.update(given[~np.isnan(given)].tolist())
            if len(seen) > 1 and np.isnan(self._unit[reward]) and not are_untuned:
                self._zero[reward] = min(seen)
                self._unit[reward] = max(seen) - min(seen)

    def of(self, values: np.ndarray) -> np.ndarray:
        """0 where a reward does not apply, or has no unit yet."""
        return np.nan_to_num((values - self._zero) / self._unit).round(_DECIMALS)

    def share_met(self, values: np.ndarray) -> float:
        """Of the rows of values [rows, rewards], those that pass every check.

        A reward that has had just two values is taken for a check. With any other reward, nothing passes.
        """
        are_checks = self._are_built_in | np.array([len(seen) == 2 for seen in self._values])
        best = np.where(self._are_built_in, 1.0, [max(seen, default=np.nan) for seen in self._values])
        applies = ~np.isnan(values)
        if not (are_checks.all() and applies.any()):
            return 0.0
        passes = ((values == best) | ~applies).all(1)
        return float(passes[applies.any(1)].mean())
