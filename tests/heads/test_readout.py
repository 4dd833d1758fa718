"""The head by itself, on made-up features."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from bbt_ipt.heads.evidence import Prior, regress
from bbt_ipt.heads.readout import SCORES, SENTENCE, STATE, Readout
from bbt_ipt.measures.metrics import calibration_error


def features(rows, labels, telling, seed=0, width=12, strength=1.0):
    generator, targets = np.random.default_rng(seed), np.arange(rows) % labels
    made = {
        name: generator.standard_normal((rows, labels if name == SCORES else width))
        for name in (SCORES, STATE, SENTENCE)
    }
    means = 3 * np.eye(labels) if telling == SCORES else np.random.default_rng(9).standard_normal((labels, width))
    made[telling] += strength * means[targets]
    return made, targets


@pytest.mark.parametrize("telling", [SCORES, STATE, SENTENCE])
def test_it_finds_whichever_feature_tells_the_label(telling):
    head, _ = Readout.fit(*features(48, 3, telling), labels=3)
    fresh, targets = features(600, 3, telling, seed=1)
    assert (head.apply(fresh).argmax(1) == targets).mean() > 0.88


@pytest.mark.parametrize("strength", [0, 0.4])
def test_it_is_about_as_sure_as_it_is_right(strength):
    head, _ = Readout.fit(*features(96, 3, STATE, strength=strength), labels=3)
    fresh, targets = features(3000, 3, STATE, seed=1, strength=strength)
    odds = softmax(head.apply(fresh), 1)
    assert calibration_error(odds.max(1), odds.argmax(1) == targets) < 0.08


def test_left_out_predictions_do_not_flatter():
    made, targets = features(40, 2, STATE, width=200, strength=0)
    head, left_out = Readout.fit(made, targets, labels=2)
    assert (head.apply(made).argmax(1) == targets).mean() > 0.9
    assert (left_out.argmax(1) == targets).mean() < 0.7


def test_regression_is_ridge_with_the_weights_that_it_chose():
    generator = np.random.default_rng(0)
    block, noise = generator.standard_normal((30, 4)), generator.standard_normal((30, 1))
    block, wanted = block - block.mean(0), (block[:, :1] + noise) * [1, -1]
    fit = regress([block], np.zeros((30, 2)), wanted - wanted.mean(0), Prior())
    pull = block.T @ (wanted - wanted.mean(0) - block @ fit.weights[0]) / fit.weights[0]
    assert pull.min() > 0
    np.testing.assert_allclose(pull, pull[0, 0], rtol=1e-5)


def test_the_tuned_model_gets_weight_only_if_held_back_rows_speak_for_it():
    head, left_out = Readout.fit(*features(60, 3, STATE, strength=0.4), labels=3)
    targets, noise = np.arange(60) % 3, np.random.default_rng(3).standard_normal((60, 3))
    assert head.joined(left_out, 5 * noise, targets).tuned_weight == 0
    slightly_better = left_out + 0.5 * noise + 0.1 * np.eye(3)[targets]
    assert head.joined(left_out, slightly_better, targets).tuned_weight == 0
    assert head.joined(left_out, noise + 4 * np.eye(3)[targets], targets).tuned_weight > 0.5


@given(st.integers(2, 12), st.integers(2, 4), st.sampled_from([0.0, 1e-9, 1.0, 1e6]))
def test_any_few_rows_give_finite_logits_that_survive_saving(rows, labels, scale):
    made, targets = features(rows, labels, STATE)
    made = {name: own * scale for name, own in made.items()}
    head, left_out = Readout.fit(made, targets, labels=labels)
    assert np.isfinite(left_out).all()
    np.testing.assert_array_equal(Readout.read(head.arrays()).apply(made), head.apply(made))
    assert np.isfinite(head.apply(made)).all()


def test_memory_is_linear_in_the_rows():
    made, targets = features(12_000, 120, SENTENCE, width=32)
    tracemalloc.start()
    _, left_out = Readout.fit(made, targets, labels=120)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000**2 * 8 / 4
    assert (left_out.argmax(1) == targets).mean() > 0.8


@pytest.mark.parametrize("telling", [STATE, SENTENCE])
def test_many_labels_lean_on_the_block_that_tells_and_do_not_mask_one_another(telling):
    def made(seed):
        own, targets = features(600, 30, telling, seed, width=4, strength=6.0)
        return {name: own[name] for name in (STATE, SENTENCE)}, targets

    (other, targets), heads = made(1), [Readout.fit(*made(0), labels=30, most_regressed=n)[0] for n in (20, 30)]
    logistic, least_squares = ((head.apply(other).argmax(1) == targets).mean() for head in heads)
    assert logistic > least_squares + 0.1
    assert max(heads[0].weights, key=lambda name: np.abs(heads[0].weights[name]).sum()) == telling


def test_many_labels_with_one_row_each_give_finite_logits():
    made, targets = features(25, 25, SENTENCE)
    head, left_out = Readout.fit({SENTENCE: made[SENTENCE]}, targets, labels=25)
    assert np.isfinite(left_out).all()
    assert (head.apply(made).argmax(1) == targets).mean() > 0.9
