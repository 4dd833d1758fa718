"""Losses, metrics, calibration and the selection rule."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import f1_score, matthews_corrcoef

from bbt_ipt.measures import metrics
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.losses import centred, cross_entropy, hinge
from bbt_ipt.measures.selection import DevCheck, chosen, dev_loss


@pytest.mark.parametrize(
    ("metric", "predictions", "accepted", "expected"),
    [
        ("accuracy", "aab", ["a", "b", "cb"], 200 / 3),
        ("macro_f1", "aaab", "aabb", 100 * (0.8 + 2 / 3) / 2),
        ("matthews", "aaab", "aabb", 100 / 3**0.5),
        ("matthews", "aaaa", "aabb", 0),
        ("exact_match", ["The Cat!", "A", "+"], [["dog", "cat"], ["an"], ["-"]], 100 / 3),
        ("token_f1", ["red fox"], [["the red red hen"]], 40),
        ("rouge_l", ["a b c d", "привет мир"], [["a c x d"], ["привет мир"]], 87.5),
    ],
)
def test_metrics(metric, predictions, accepted, expected):
    assert metrics.measure(metric, list(predictions), [list(own) for own in accepted]) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abce")), min_size=1, max_size=20))
def test_metrics_over_classes_equal_scikit_learns(pairs):
    truth, guesses = zip(*pairs, strict=True)
    theirs = f1_score(truth, guesses, average="macro", zero_division=0), matthews_corrcoef(truth, guesses)
    ours = [metrics.measure(name, guesses, truth) / 100 for name in ("macro_f1", "matthews")]
    assert ours == pytest.approx(theirs)


def test_loss_values():
    scores, targets = np.array([[0.0, 1.0, -np.inf], [5.0, 0.0, 4.0]]), np.array([0, 0])
    assert cross_entropy(scores, targets)[0] == pytest.approx((np.log1p(np.e) + np.log1p(np.exp(-5) + np.exp(-1))) / 2)
    assert hinge(scores, targets)[0] == pytest.approx((3 + 1) / 2)
    assert cross_entropy(np.array([[-1.0], [-3.0]]), targets)[0] == 2


@given(
    plain=st.sampled_from([cross_entropy, hinge]),
    seed=st.integers(0, 999),
    width=st.integers(1, 4),
    share=st.floats(0, 1),
)
def test_loss_gradients_match_finite_differences(plain, seed, width, share):
    loss = centred(plain, share)
    generator = np.random.default_rng(seed)
    scores, direction = generator.standard_normal((2, 5, width)) * 2
    targets = generator.integers(width, size=5)
    ahead, behind = loss(np.array([scores + 1e-6 * direction, scores - 1e-6 * direction]), targets)[0]
    assert (ahead - behind) / 2e-6 == pytest.approx((loss(scores, targets)[1] * direction).sum(), abs=1e-5)


def test_a_centred_loss_overlooks_bias_but_not_a_lone_row():
    scores, targets = np.array([[1.0, 0], [0, 1.0]]), np.array([0, 1])
    assert centred(cross_entropy)(scores + np.array([9, -4]), targets)[0] == pytest.approx(np.log1p(np.exp(-1)))
    assert centred(cross_entropy)(scores[:1], targets[:1])[0] == pytest.approx(np.log1p(np.exp(-1)))


def test_on_dev_a_point_that_is_mostly_right_but_too_sure_beats_one_that_knows_nothing():
    targets = np.zeros(10, dtype=int)
    too_sure = np.array([[12.0, 0]] * 8 + [[0, 12.0]] * 2)
    assert dev_loss(cross_entropy, too_sure, targets) < np.log(2) < cross_entropy(too_sure, targets)[0]
    assert dev_loss(cross_entropy, np.full((10, 1), -3.0), targets) == 3


def test_calibration_recovers_a_known_bias_and_temperature():
    generator = np.random.default_rng(0)
    logits = generator.standard_normal((4000, 3)) * 2
    targets = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    fitted = Calibration.fit(logits * 0.25 + [3, 0, -1], targets)
    assert fitted.temperature == pytest.approx(0.25, rel=0.1)
    assert np.diff(fitted.bias) * fitted.temperature == pytest.approx([3, 1], abs=0.1)


def test_calibration_stays_finite_on_separable_rows():
    assert 0.1 < Calibration.fit(np.array([[1.0, 0], [0, 1.0]]), np.array([0, 1])).temperature < 1


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 100)), min_size=1, max_size=6))
def test_the_choice_is_never_worse_than_the_start_on_dev(points):
    history = [DevCheck(*point) for point in points]
    best = history[chosen(history)]
    assert best.dev_loss <= history[0].dev_loss
    assert best.dev_score >= history[0].dev_score


@given(st.integers(1, 500), st.booleans())
def test_rows_that_all_score_alike_get_the_exact_binomial_interval(rows, are_right):
    resamples = metrics.resampled("accuracy", ["a" if are_right else "b"] * rows, [["a"]] * rows)
    exact = binomtest(rows * are_right, rows).proportion_ci()
    assert metrics.interval("accuracy", resamples, rows) == pytest.approx([100 * exact.low, 100 * exact.high])
    assert metrics.interval(metrics.REWARD, [float(are_right)] * 9, rows) == pytest.approx(exact, abs=1e-9)
