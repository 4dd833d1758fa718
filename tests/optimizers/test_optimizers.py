"""One suite walks every optimizer, on problems whose optimum is known."""

import numpy as np
import pytest

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.optimizers import OPTIMIZERS
from bbt_ipt.optimizers.protocol import Population, Problem, make_optimizer, prior

every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def solve(name, dim=6, budget=150, seed=0, bend=0.0, broken=False, **more):
    """Least squares on 30 scores that are linear in z, or bent. Returns the best guess and the optimum."""
    generator = np.random.default_rng(1)
    matrix, optimum = generator.standard_normal((dim, 30)) / dim**0.5, generator.standard_normal(dim)

    def scores_of(z):
        linear = z @ matrix
        return (linear + bend * np.sin(2 * linear)).reshape(*z.shape[:-1], 15, 2)

    def loss(scores):
        error = scores - scores_of(optimum)
        return np.square(error).mean((-2, -1)), error / 15

    problem = Problem(optimizer=name, start=np.zeros(dim), budget=budget, seed=seed, **more)
    optimizer, spent = make_optimizer(problem), 0
    while spent + len(points := optimizer.ask()) <= budget:
        losses = loss(scores_of(points))[0] + prior(problem.prior_weight, points)
        if broken and len(points) > 1:
            losses[-1] = np.inf
        optimizer.tell(Population(points, losses, scores_of(points), loss))
        spent += len(points)
    return optimizer.recommend(), optimum


def share_left(found, optimum):
    return np.linalg.norm(found - optimum) / np.linalg.norm(optimum)


@every_optimizer
@pytest.mark.parametrize("broken", [False, True])
def test_it_gets_closer(name, broken):
    assert share_left(*solve(name, broken=broken)) < 0.9


@every_optimizer
@pytest.mark.parametrize("dim", [1, 5])
def test_seed_zero_repeats_and_no_global_generator_is_used(name, dim):
    if dim == 1 and name.endswith("CMA"):
        with pytest.raises(BbtIptError, match="two dimensions"):
            solve(name, dim)
        return
    state = np.random.get_state()[1].copy(), np.random.get_state()[2]
    first = solve(name, dim, 40)[0]
    np.testing.assert_equal(state, np.random.get_state()[1:3])
    np.random.seed(5)
    np.testing.assert_array_equal(first, solve(name, dim, 40)[0])


def test_cma_converges_and_outlasts_its_own_convergence():
    assert share_left(*solve("cma", dim=2, budget=3000)) < 1e-3


def test_the_surrogate_solves_a_linear_problem_in_two_rounds():
    assert share_left(*solve("surrogate", dim=10, budget=26)) < 0.03


def test_the_surrogate_beats_cma_on_a_bent_problem():
    ours, theirs = (
        share_left(*solve(name, 10, budget, bend=0.3)) for name, budget in (("surrogate", 75), ("cma", 300))
    )
    assert ours < min(0.1, theirs)


def test_the_surrogate_works_with_fewer_probes_than_dimensions():
    assert share_left(*solve("surrogate", dim=20, budget=120, population=5)) < 0.3


def test_the_prior_pulls_the_surrogate_towards_the_centre():
    found, optimum = solve("surrogate", prior_weight=1.0)
    assert np.linalg.norm(found) < 0.5 * np.linalg.norm(optimum)
