"""MSF on the linearized model."""

import numpy as np
import pytest
import torch
from helpers import prompted

import bbt_ipt
from bbt_ipt.core.adaptation import Adapters
from bbt_ipt.core.templates import default_template
from bbt_ipt.msf import slopes
from bbt_ipt.msf.episodes import Episodes, draw, held_back_loss, learn_cores
from bbt_ipt.msf.linearized import LinearTask
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.search import SearchRules


@pytest.mark.parametrize("name", ["flan", "llama-chat", "roberta", "opt"])
def test_slopes_predict_the_real_model_near_the_centre(name, suite):
    model, task = prompted(name), load_task(suite / "questions.jsonl")
    rows = FramedRows(task.framing(default_template(model.info, task.kind), 32), task.pool[:6])
    basis = slopes.principal_basis(model, [rows], None)
    taken = slopes.slopes_of(model, basis, rows)
    cores = 1e-4 * torch.randn(2, *basis.core_shape, generator=torch.Generator().manual_seed(0))
    cores[1] = -cores[0]
    above, below = model.log_probs(Adapters(cores, basis), rows.inputs).detach().numpy()
    real = np.isfinite(taken["scores"])
    predicted = np.tensordot(taken["slopes"].astype(float), cores[0], 3)[real]
    np.testing.assert_allclose((above[real] - below[real]) / 2, predicted, atol=0.03 * np.abs(predicted).max())


def linear_task(seed):
    """Only the last few of the directions that are read say anything of the label."""
    generator, targets = torch.Generator().manual_seed(seed), torch.arange(48) % 2
    read = torch.randn(48, 24, generator=generator)
    read[:, -3:] += (2 * targets[:, None] - 1) * torch.randn(3, generator=generator)
    written = torch.randn(2, generator=generator)
    own = written[:, None] * read[:, None, :]
    return LinearTask("classification", torch.zeros(48, 2), torch.stack([own, -own], 1)[:, :, None], targets)


@pytest.mark.parametrize("learns", ["reads", "both"])
def test_learning_helps_tasks_that_it_never_saw(learns):
    def loss(steps):
        episodes = Episodes(learns, rate=0.05, decay=0.0)
        cores = learn_cores(
            list(map(linear_task, range(20))), dim=3, steps=steps, seed=0, episodes=episodes, rules=SearchRules()
        )
        new = (draw(linear_task(seed), np.random.default_rng(0), 0) for seed in range(100, 120))
        return np.mean([held_back_loss(*episode, cores, SearchRules()) for episode in new])

    assert loss(80) < 0.8 * loss(0)


def test_each_recipe_gives_a_subspace_of_its_own_from_the_same_slopes(suite, model, model_folder, monkeypatch):
    def learn(recipe, **more):
        small = dict(model=model, tune="adapter", dim=2, steps=6, shots=4, recipe=recipe)
        return load_subspace(bbt_ipt.learn_subspace(suite, **small, **more))

    first = learn("smooth")
    monkeypatch.setattr(slopes, "slopes_of", None)
    learned = [first, learn("plain"), learn("derived", sentence_model=model_folder("bert"))]
    assert len({own.checksum for own in learned}) == 3
    assert learn("smooth").checksum == first.checksum
    assert {task.kind for task in first.tasks} == {"classification", "choice", "generation"}
