"""A trust-region search on a linear model of the detail behind each loss.

An evaluation returns N x C log-probabilities, of which CMA-ES uses one number. The loss is far from linear in z,
but each of those nearly is. So a round probes around the best point, fits their slopes to every
evaluation so far, minimizes the loss on that model for three radii, and evaluates those steps.
"""

import numpy as np
from scipy.optimize import minimize

from bbt_ipt.optimizers.protocol import LossOfDetail, Population, Problem, prior

PROBE_DISTANCE = 1.0
_FIRST_RADIUS = 2.0
_LATER_PROBE_SHARE = 0.5
_RADIUS_FACTORS = (0.5, 1.0, 2.0)
_MOST_REMEMBERED = 1000
# Steps land on a grid, so that rounding differences between backends don't send the search elsewhere.
_GRID = 64


class Surrogate:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._generator = np.random.default_rng(problem.seed)
        self._left = problem.budget
        self._centre = problem.start
        self._centre_loss = np.inf
        self._centre_detail: np.ndarray | None = None
        self._points: list[np.ndarray] = []
        self._details: list[np.ndarray] = []
        self._widest_probe = problem.step_size or PROBE_DISTANCE
        self._radius = _FIRST_RADIUS * self._widest_probe
        self._directions = np.empty((0, problem.dim))
        self._steps: np.ndarray | None = None

    def ask(self) -> np.ndarray:
        points = self._probes() if self._steps is None else self._steps
        return np.vstack([self._centre, points]) if self._centre_detail is None else points

    def tell(self, population: Population) -> None:
        points, losses, detail, loss_of_detail = population
        self._left -= len(points)
        if self._centre_detail is None:
            self._centre_loss = losses[0]
            self._centre_detail = detail[0]
        finite = np.isfinite(losses)
        self._points = [*self._points, *points[finite]][-_MOST_REMEMBERED:]
        self._details = [*self._details, *detail[finite]][-_MOST_REMEMBERED:]
        best = int(losses.argmin())
        improved = losses[best] < self._centre_loss
        if self._steps is not None:
            taken = float(np.linalg.norm(points[best] - self._centre))
            self._radius = max(taken if improved else self._radius / 3, 4 / _GRID)
        if improved:
            self._centre = points[best]
            self._centre_loss = losses[best]
            self._centre_detail = detail[best]
        self._steps = self._model_steps(loss_of_detail) if self._steps is None else None
        if self._problem.rows_rotate:
            self._points = []
            self._details = []
            self._centre_detail = None

    def recommend(self) -> np.ndarray:
        return self._centre

    @property
    def _probe_distance(self) -> float:
        return min(self._widest_probe, max(self._radius, self._widest_probe / 4))

    def _probes(self) -> np.ndarray:
        dim = self._problem.dim
        steps = len(_RADIUS_FACTORS)
        wanted = self._problem.population or (max(1, round(dim * _LATER_PROBE_SHARE)) if self._points else dim)
        # Even a small budget gets two rounds, and the last round spends what a further one couldn't use.
        count = min(wanted, dim, max(1, self._problem.budget // 2 - steps))
        if self._left < 2 * (count + steps):
            count = min(dim, max(1, self._left - steps - (self._centre_detail is None)))
        if len(self._directions) < count:
            # Rounds use up one orthonormal basis before they draw the next, so no direction goes stale.
            basis = np.linalg.qr(self._generator.standard_normal((dim, min(dim, _MOST_REMEMBERED))))[0].T
            self._directions = np.vstack([self._directions, basis])
        directions = self._directions[:count]
        self._directions = self._directions[count:]
        return self._centre + self._probe_distance * directions

    def _slopes(self, at_centre: np.ndarray) -> np.ndarray:
        """[d, N * C] by weighted least squares; a linear model's error grows as distance squared."""
        moves = np.array(self._points) - self._centre
        with np.errstate(invalid="ignore"):  # an absent answer has -inf everywhere
            changes = np.nan_to_num(np.array(self._details) - at_centre, posinf=0, neginf=0)
        trust = 1 / (1 + np.square(moves / self._probe_distance).sum(1, keepdims=True))
        weighted = moves * trust
        ridge = 1e-4 * self._probe_distance**2 * np.eye(moves.shape[1])
        return np.linalg.solve(weighted.T @ weighted + ridge, weighted.T) @ (changes.reshape(len(moves), -1) * trust)

    def _model_steps(self, loss_of_detail: LossOfDetail) -> np.ndarray | None:
        assert self._centre_detail is not None
        model = self._slopes(self._centre_detail), self._centre_detail
        steps = [self._best_within(factor * self._radius, loss_of_detail, *model) for factor in _RADIUS_FACTORS]
        return np.unique(np.round((self._centre + np.array(steps)) * _GRID) / _GRID, axis=0)

    def _best_within(
        self, radius: float, loss_of_detail: LossOfDetail, slopes: np.ndarray, at_centre: np.ndarray
    ) -> np.ndarray:
        weight = self._problem.prior_weight

        def objective(free: np.ndarray) -> tuple[float, np.ndarray]:
            # free / sqrt(1 + |free|^2) maps all of space into the unit ball, so no constraint is needed.
            shrink = (1 + free @ free) ** -0.5
            step = radius * shrink * free
            z = self._centre + step
            loss, pull = loss_of_detail(at_centre + (step @ slopes).reshape(at_centre.shape))
            gradient = slopes @ pull.ravel() + weight * z
            return float(loss + prior(weight, z)), radius * shrink * (gradient - shrink**2 * (gradient @ free) * free)

        options = {"maxiter": 200, "ftol": 1e-10, "gtol": 1e-7}
        free = minimize(objective, np.zeros(len(slopes)), jac=True, method="L-BFGS-B", options=options).x
        return radius * free / (1 + free @ free) ** 0.5
