"""Labels and choices: a fixed subspace is searched from its centre, under a Gaussian prior.

Generated text takes this way too, if a subspace of soft prompts or of top-layer adapters is asked for.
"""

import numpy as np

from bbt_ipt.core.records import Kind
from bbt_ipt.core.settings import ADAPTER_DIM, RANDOM_DIM
from bbt_ipt.measures.losses import movement
from bbt_ipt.subspaces.adapter import SURVEYED_ROWS, AdapterSubspace
from bbt_ipt.subspaces.prompt import PromptSubspace
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.jobs import styles
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.search.loop import Course, population_rows
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

MOST_JUDGED_ROWS = 256
ROTATING_ROWS = 96
"""With more training rows than can be judged on, each population gets so many."""
PROMPT_PRIOR = 0.25
"""1 would be the training tasks' own spread."""
ADAPTER_PRIOR = 3.0
REACH: dict[Kind, float] = {"classification": 1.4, "choice": 0.7, "generation": 1.0}
"""In an adapter subspace, a standard normal z moves the log-probabilities by this much."""
_UNIT_PROBES = 7
_LEAST_MOVEMENT = 1e-3
_RANDOM_PROMPT_STEP = 1.0
_BUDGET_PER_CODE = 6
_DEV_CHECKS = 5
_COSTLY_DEV_CHECKS = 2


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    subspace = subspace_of(trial)
    evaluator = trial.evaluator
    search = Search(
        subspace,
        evaluator,
        trial.new_budget(),
        prior_weight=_prior_weight(subspace, evaluator),
        approximate=approximate and _gains_by_approximating(subspace, evaluator),
        callback=trial.callback,
    )
    is_random_prompt = subspace.kind == "prompt" and not subspace.tasks
    course = Course(
        free=np.arange(subspace.dim),
        step_size=_RANDOM_PROMPT_STEP if is_random_prompt else None,
        rows_per_population=trial.settings.batch_rows or _usual_rows(evaluator),
        dev_checks=_COSTLY_DEV_CHECKS if _is_causal_adapter(subspace) else _DEV_CHECKS,
        is_futile=trial.is_futile,
    )

    search.start_at(np.array(trial.init.record.z) if trial.init else np.zeros(subspace.dim))
    can_probe = search.budget.left > _UNIT_PROBES and not evaluator.objective.counts_answers
    if subspace.kind != "prompt" and can_probe and not any(search.history[0].z or ()):
        rows = population_rows(search, course, 0, trial.settings.seed)
        search.move_to(_with_measured_unit(search.subspace, evaluator, rows, trial.settings.seed))
    if trial.settings.start == "codes":
        _try_the_codes(search)
    return Opening(search, course)


def subspace_of(trial: ForwardTrial) -> Subspace:
    """The learned one, or else a random one."""
    settings = trial.settings
    if trial.learned:
        return trial.learned
    if trial.kind == "lora":
        return styles.random_styles(trial)
    if trial.kind == "adapter":
        survey = trial.evaluator.backend.survey(trial.train.chunks(SURVEYED_ROWS)[0].inputs, settings.layers)
        return AdapterSubspace.random(trial.info, survey, dim=settings.dim or ADAPTER_DIM, seed=settings.seed)
    dim = settings.dim or RANDOM_DIM
    return PromptSubspace.random(trial.info, dim=dim, prompt_length=trial.prompt_length, seed=settings.seed)


def _prior_weight(subspace: Subspace, evaluator: Evaluator) -> float:
    """A random prompt subspace has no spread of good solutions to take a prior from."""
    if not evaluator.objective.has_prior:
        return 0.0
    if subspace.kind != "prompt":
        return ADAPTER_PRIOR / len(evaluator.train)
    return PROMPT_PRIOR / len(evaluator.train) if subspace.tasks else 0.0


def _is_causal_adapter(subspace: Subspace) -> bool:
    return subspace.kind == "adapter" and subspace.model.family == "causal"


def _gains_by_approximating(subspace: Subspace, evaluator: Evaluator) -> bool:
    if subspace.kind != "adapter" or _is_causal_adapter(subspace):
        return True
    # Here it means scoring only the tokens that tell long labels apart.
    words = evaluator.train.framing.words
    return subspace.model.family == "seq2seq" and bool(words) and max(evaluator.backend.spell(words).tokens) > 1


def _usual_rows(evaluator: Evaluator) -> int | None:
    if evaluator.objective.counts_answers:
        return styles.ANSWERED_ROWS
    return ROTATING_ROWS if evaluator.more_train else None


def _with_measured_unit(subspace: Subspace, evaluator: Evaluator, rows: FramedRows, seed: int) -> Subspace:
    """Measures how far random codes move the log-probabilities, so that one step size suits every task."""
    probes = np.random.default_rng([seed, 1]).standard_normal((_UNIT_PROBES, subspace.dim))
    probes[0] = 0
    candidates = subspace.with_unit(1.0).decode(probes)
    evaluator.count(candidates, rows)
    log_probs = evaluator.backend.log_probs(candidates, rows.inputs).astype(float)
    moved = max(movement(log_probs[1:], log_probs[0], evaluator.objective.centring), _LEAST_MOVEMENT)
    # Three figures, so that rounding differences between backends don't send the search elsewhere.
    return subspace.with_unit(float(f"{REACH[rows.framing.kind] / moved:.3g}"))


def _try_the_codes(search: Search) -> None:
    """Those of the training tasks that are most like this one."""
    rows = search.evaluator.train
    affordable = search.budget.left // _BUDGET_PER_CODE // search.budget.price(len(rows))
    codes = search.subspace.codes_like(rows.framing)[:affordable]
    if len(codes):
        search.evaluate(codes, rows)
        search.check_best()
