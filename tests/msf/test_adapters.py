"""MSF on the linearized model."""

import numpy as np
import pytest
import torch
from helpers import prompted

import bbt_ipt
from bbt_ipt.core.adaptation import Adapters
from bbt_ipt.core.templates import default_template
from bbt_ipt.msf import slopes
from bbt_ipt.msf.cores import learn_cores
from bbt_ipt.msf.linearized import LinearTask, fit
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.task import FramedRows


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


def test_learned_cores_fit_tasks_that_they_never_saw_better_than_random_ones():
    def loss(cores):
        new = [linear_task(seed).within(cores) for seed in range(100, 120)]
        logits = [task.slopes @ (found.z * found.unit) for task, found in zip(new, map(fit, new), strict=True)]
        return float(torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat([task.targets for task in new])))

    learned = learn_cores(list(map(linear_task, range(20))), dim=3, steps=80, seed=0, alpha=0.1)
    assert loss(learned) < 0.8 * loss(torch.randn(learned.shape, generator=torch.Generator().manual_seed(0)))


def test_the_slopes_are_kept_for_another_subspace(suite, model, monkeypatch):
    def learn(steps):
        return load_subspace(bbt_ipt.learn_subspace(suite, model=model, tune="adapter", dim=2, steps=steps, shots=4))

    first = learn(6)
    monkeypatch.setattr(slopes, "slopes_of", None)
    assert learn(12).checksum != first.checksum == learn(6).checksum
    assert {task.kind for task in first.tasks} == {"classification", "choice", "generation"}
