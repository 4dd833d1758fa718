"""The second stage of a run: loads what the method needs, reads the labelled rows, and makes the method's trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from itertools import accumulate
from pathlib import Path
from pkgutil import resolve_name

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.journal import Journal
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.protocol import Backend, Expected
from bbt_ipt.backends.recent import Recent
from bbt_ipt.core import templates
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing
from bbt_ipt.core.run_settings import ModelSettings, Prompting, Shortening, SubspaceSettings
from bbt_ipt.core.settings import DEFAULT_PROMPT_LENGTH, NO_SENTENCE_MODEL, default_encoder
from bbt_ipt.heads.readout import LIKENESS, SCORES, SENTENCE, STATE
from bbt_ipt.measures.metrics import RECOVERED, REWARD
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.optimizers.custom import Custom
from bbt_ipt.optimizers.protocol import make_optimizer
from bbt_ipt.runner.footprint import check_fits
from bbt_ipt.runner.framing import check_answers, framing_of, learned_subspace
from bbt_ipt.runner.harm_check import watched_rows
from bbt_ipt.runner.plan import Plan
from bbt_ipt.store import folders
from bbt_ipt.tasks.shots import Shots, balanced_sample, draw_shots, is_among
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tasks.unreadable import warn_if_unreadable
from bbt_ipt.tuning.baking.lessons import HELD_BACK
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.jobs.labels import MOST_JUDGED_ROWS, subspace_of
from bbt_ipt.tuning.methods import REWARD_BUDGET
from bbt_ipt.tuning.objectives import OBJECTIVES
from bbt_ipt.tuning.objectives.base import Objective
from bbt_ipt.tuning.objectives.divergence import Divergence
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.readout import FeatureReader, UntunedFit, are_pairs
from bbt_ipt.tuning.trial import EncoderTrial, ForwardTrial, GradientTrial, Trial

_SPELLED_ROWS = 256
_SPARE_TOKENS = 12
_USUAL_DEV_ROWS = 8
_MOST_WEIGHING_ROWS = 8
_FEWEST_FIRST_ROWS = 12
_USUAL_FIRST_ROWS = 32
_USUAL_FIRST_CHARACTERS = 2000
_MOST_FIRST_ROWS = 128
_MOST_ANSWERED_ROWS = 32
_MOST_PROMPTS = 24
_FEWEST_PROMPTS_TO_PART = 20
_BUDGET_PER_ANSWERED_ROW = 10
_PROMPTS_PER_WATCHED_ROW = 2


@dataclass(frozen=True)
class Prepared:
    trial: Trial
    dev: FramedRows
    """The dev rows with all their labels, which the trial's may lack."""
    encoder: SentenceEncoder | None
    head: UntunedFit | None = None
    journal: Journal | None = None
    notes: tuple[str, ...] = ()


def draw(plan: Plan) -> Shots:
    """A row that the run to go on from has fitted can't judge anything, so it stays a training row."""
    train, dev, _ = drawn = draw_shots(plan.task, plan.settings.shots, plan.settings.seed)
    fitted = set(plan.init.trained_on) if plan.init else set()
    fresh = tuple(row for row in dev if not is_among(row, fitted))
    shots = Shots(train + tuple(row for row in dev if is_among(row, fitted)), fresh, drawn.digest)
    usual = min(_USUAL_DEV_ROWS, (len(train) + len(dev) + 3) // 4)
    if _learns_to_write(plan):
        shots = shots.with_dev_of(min(_MOST_ANSWERED_ROWS, max(usual, len(shots.train) // 6)))
    return shots.with_every_answer(plan.task.test) if plan.task.kind == "generation" else shots


def _learns_to_write(plan: Plan) -> bool:
    """Every row counts there, and a few suffice to choose on. The rivals get the same division."""
    is_rival = plan.row.changes_model or not plan.row.tunes
    return plan.task.kind == "generation" and not plan.user_code.rewards and (plan.kind == "lora" or is_rival)


def measures_references(plan: Plan) -> bool:
    return plan.measures and not plan.user_code.rewards


def backend_for(plan: Plan, compute: Compute) -> Backend:
    if plan.row.needs_model:
        return LocalBackend(compute.local(plan.default_model))
    expected = Expected(plan.subspace.model, plan.subspace, is_tuned=plan.row.searches) if plan.subspace else None
    return compute.forward_only(plan.default_model, expected)


def prepare(plan: Plan, shots: Shots, compute: Compute, work: Path | None, meter: Meter | None = None) -> Prepared:
    """`work` is a folder for what a resumed run needs. The clock starts once the models are loaded."""
    if plan.row.needs == "encoder":
        encoder = compute.sentence_encoder(plan.settings.probe_model)
        most_tokens = plan.settings.max_tokens if isinstance(plan.settings, Shortening) else encoder.recipe.max_tokens
        framing = plan.task.framing("{text}", most_tokens)
        probing = EncoderTrial(**_rows(plan, shots, framing), meter=Meter(), info=encoder.info, encoder=encoder)
        return Prepared(probing, probing.dev, encoder)
    sentences, notes = readout_encoder(plan.settings, compute)
    backend = backend_for(plan, compute)
    check_fits(plan, compute)
    meter = meter or Meter()
    if work:
        folders.note_model(work, backend.info)
    journal = None if plan.row.needs_model else Journal(backend, work, meter)
    trial = forward_trial(plan, shots, Recent(journal or backend), meter, compute.placement.can("score"))
    trial = replace(trial, is_over=partial(_is_over, plan, meter, journal))
    if plan.row.needs_model:
        checkpoint = work and work / "descent" / "state.safetensors"
        trial = GradientTrial(**vars(trial), model=compute.local(plan.default_model), checkpoint=checkpoint)
    head = _untuned_readout(plan, trial, sentences) if plan.settings.readout else None
    notes += head.notes if head else []
    dev = _judged(plan, trial.dev)
    wants_the_search = "budget" in plan.asked.model_fields_set
    if head and plan.kind == "adapter" and not wants_the_search:
        trial = replace(trial, is_futile=partial(head.gains_nothing, trial.evaluator.backend, dev))
    return Prepared(_bounded(plan, trial, head), dev, sentences, head, journal, tuple(notes))


def _is_over(plan: Plan, meter: Meter, journal: Journal | None) -> bool:
    if plan.finishes and journal and journal.has_caught_up:
        return True
    minutes = plan.settings.minutes if isinstance(plan.settings, SubspaceSettings) else None
    return minutes is not None and meter.seconds > 60 * minutes


def _rows(plan: Plan, shots: Shots, framing: Framing) -> dict:
    train = shots.train
    dev = shots.to_choose_on(by_label=framing.kind == "classification")
    rows = {"train": FramedRows(framing, train), "dev": FramedRows(framing, dev)}
    return rows | {"settings": plan.settings, "metric": plan.task.metric}


def forward_trial(plan: Plan, shots: Shots, backend: Backend, meter: Meter, can_score: bool) -> ForwardTrial:
    settings = plan.settings
    subspace = learned_subspace(plan, backend.info)
    user_code = plan.user_code
    rows = _rows(plan, shots, framing_of(plan, backend, subspace))
    warn_if_unreadable(backend.spell(rows["train"].texts[:_SPELLED_ROWS]), backend.info.name)
    if plan.task.kind == "generation" and not (user_code.rewards or plan.task.prompt):
        check_answers(plan, backend, rows["train"])
    asked_length = settings.prompt_length if isinstance(settings, Prompting) else None
    calibrate = settings.calibrate and plan.task.kind == "classification"
    return ForwardTrial(
        **rows,
        meter=meter,
        info=backend.info,
        evaluator=Evaluator(
            backend=backend,
            objective=_objective(plan, backend, can_score, calibrate),
            train=rows["train"],
            dev=rows["dev"],
            calibrate=calibrate,
            meter=meter,
        ),
        prompt_length=asked_length or (subspace and subspace.prompt_length) or DEFAULT_PROMPT_LENGTH,
        learned=subspace,
        make_optimizer=make_optimizer if user_code.optimizer is None else partial(Custom, user_code.optimizer),
        init=plan.init,
        callback=user_code.callback,
        kind=plan.kind,
    )


def _objective(plan: Plan, backend: Backend, can_score: bool, calibrate: bool) -> Objective:
    if plan.task.prompt:
        return Divergence(RECOVERED, untuned=backend)
    rewards = plan.user_code.rewards
    if rewards:
        return RewardObjective(REWARD, rewards=rewards, guards=plan.settings.is_guarded)
    loss = plan.loss or ("cross-entropy" if can_score else "metric")
    return resolve_name(OBJECTIVES[loss].implementation)(plan.task.metric, float(calibrate), plan.user_code.metric)


def readout_encoder(settings: ModelSettings, compute: Compute) -> tuple[SentenceEncoder | None, list[str]]:
    """The encoder, and a note if the default one can't be had. One that was named must be."""
    name = settings.sentence_model or default_encoder()
    if not settings.readout or name == NO_SENTENCE_MODEL:
        return None, []
    try:
        return compute.sentence_encoder(name), []
    except BbtIptError:
        if settings.sentence_model:
            raise
    note = f"The readout goes without sentence embeddings, as {name} can't be loaded. --sentence-model names another."
    log.warning(note)
    return None, [note]


def shortlists(plan: Plan, framing: Framing) -> bool:
    """A template that lists the labels would read differently with each shortlist."""
    lists_them = templates.OPTIONS in templates.parse(framing.template)
    return bool(plan.settings.readout) and len(framing.labels) > templates.MOST_LISTED_LABELS and not lists_them


def _untuned_readout(plan: Plan, trial: ForwardTrial, encoder: SentenceEncoder | None) -> UntunedFit:
    names = {
        STATE,
        *([] if shortlists(plan, trial.train.framing) else [SCORES]),
        *([SENTENCE] if encoder else []),
        *([LIKENESS] if encoder and are_pairs(trial.train.texts) else []),
    }
    untouched: Adaptation = Prompts.none(trial.info.hidden_size)
    if plan.kind == "adapter":  # so that the search finds these rows' contexts ready
        untouched = subspace_of(trial).centre.untouched()
    head = UntunedFit.of(FeatureReader(trial.evaluator.backend, untouched, encoder, names), trial.train, trial.dev)
    trial.meter.charge(forward=len(head.left_out))
    return head


def is_bounded(plan: Plan) -> bool:
    return plan.row.tunes or plan.reads_out


def weighing_rows(train: int) -> int:
    """How many training rows are kept from measuring, for the search to weigh the directions on."""
    return min(_MOST_WEIGHING_ROWS, max(1, train // 3))


def first_fit(rows: Sequence[Row]) -> int:
    """How many of them the first directions come from. Those only serve the choice, so a part of the rows will do."""
    characters = accumulate(len(row.text) + len(row.outputs[0]) for row in rows[:_USUAL_FIRST_ROWS])
    usual = sum(total <= _USUAL_FIRST_CHARACTERS for total in characters)
    return min(len(rows), _MOST_FIRST_ROWS, max(usual, len(rows) // 4, _FEWEST_FIRST_ROWS))


def _judged(plan: Plan, rows: FramedRows) -> FramedRows:
    if len(rows) <= MOST_JUDGED_ROWS or not is_bounded(plan):
        return rows
    return replace(rows, rows=balanced_sample(rows.rows, MOST_JUDGED_ROWS, by_label=bool(rows.framing.labels)))


def _bounded(plan: Plan, trial: ForwardTrial, head: UntunedFit | None) -> ForwardTrial:
    """However large the task, points are judged on a sample of its rows, and on their likeliest labels."""
    train = trial.train
    dev = _judged(plan, trial.dev)
    evaluator = trial.evaluator
    if head and head.readout.shortlist:
        train = head.for_search(train)
        dev = head.for_search(dev)
        # A label is scored in too few rows for its bias to be known.
        evaluator = replace(evaluator, calibrate=False, objective=replace(evaluator.objective, centring=0.0))
    framing = train.framing
    if plan.task.kind == "generation":
        trial = replace(trial, every_row=replace(train, rows=tuple(dict.fromkeys(train.rows + trial.dev.rows))))
    if measures_references(plan):
        count = HELD_BACK if plan.task.prompt else weighing_rows(len(train))
        others = train.take(range(count, len(train))) if len(train) > count else train
        measuring = others if plan.task.prompt else others.take(range(first_fit(others.rows)))
        has_dev = dev.rows != train.rows[: len(dev)]
        train = train.take(range(count))
        trial = replace(trial, measuring=measuring)
        dev = dev if has_dev else train  # fitted rows would flatter the measured directions
    if plan.kind == "lora" and plan.task.kind == "generation":
        dev = dev.chunks(_MOST_ANSWERED_ROWS)[0]
    watched: tuple[Row, ...] = ()
    if plan.user_code.rewards:  # every answer counts
        dev = dev.chunks(_MOST_ANSWERED_ROWS // 2)[0]
        most = max(1, (plan.budget or REWARD_BUDGET) // _BUDGET_PER_ANSWERED_ROW)
        train, drafted = _judged_and_drafted(train, min(_MOST_PROMPTS, most), plan.measures)
        trial = replace(trial, measuring=drafted)
        if plan.row.searches and plan.settings.is_guarded:
            watched = watched_rows(evaluator.backend, framing, len(train) // _PROMPTS_PER_WATCHED_ROW)
    elif plan.task.kind == "generation" and not plan.settings.max_new_tokens:
        train, dev = (cut_short(rows, evaluator.backend, train.rows + dev.rows) for rows in (train, dev))
    judged = _judged(plan, train)
    more_train = None if judged is train else train
    chosen_on = dev
    if watched:  # on dev too, or the last choice would be blind to lost facts
        judged, chosen_on = (replace(rows, rows=rows.rows + watched) for rows in (judged, dev))
    evaluator = replace(evaluator, train=judged, dev=chosen_on, more_train=more_train)
    train, dev = (replace(rows, framing=framing) for rows in (train, dev))
    return replace(trial, train=train, dev=dev, evaluator=evaluator)


def _judged_and_drafted(prompts: FramedRows, most: int, measures: bool) -> tuple[FramedRows, FramedRows]:
    """Directions pass a check far more often on the prompts that they were fitted to, so others must judge them."""
    is_parted = measures and len(prompts) >= _FEWEST_PROMPTS_TO_PART
    judged = prompts.take(range(min(most, len(prompts) // 2 if is_parted else len(prompts))))
    others = prompts.take(range(len(judged), min(len(prompts), len(judged) + most)))
    return judged, others if len(others) else judged


def cut_short(rows: FramedRows, backend: Backend, like: Sequence[Row]) -> FramedRows:
    """On the way, an answer that is far longer than the references of `like` need not be finished."""
    references = nlargest(_SPELLED_ROWS, (row.thought + row.outputs[0] for row in like), key=len)
    most = min(rows.framing.max_new_tokens, 2 * max(backend.spell(references).tokens) + _SPARE_TOKENS)
    return replace(rows, framing=replace(rows.framing, max_new_tokens=most))
