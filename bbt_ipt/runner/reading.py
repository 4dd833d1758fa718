"""Loads what a job's method needs, and hands it over as a trial."""

import os
from functools import partial
from pathlib import Path

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.journal import Journal
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.backends.recent import Recent
from bbt_ipt.core import templates
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing, ModelInfo
from bbt_ipt.core.settings import DEFAULT_PROMPT_LENGTH, NO_SENTENCE_MODEL, SENTENCE_MODEL, RunSettings
from bbt_ipt.heads.readout import LIKENESS, SCORES, SENTENCE, STATE
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.optimizers.custom import Custom
from bbt_ipt.optimizers.protocol import make_optimizer
from bbt_ipt.runner.job import Job
from bbt_ipt.store import folders
from bbt_ipt.tasks.shots import Shots
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tasks.unreadable import warn_if_unreadable
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.methods.black_box import subspace_of
from bbt_ipt.tuning.reading_out import FeatureReader, UntunedFit, are_pairs
from bbt_ipt.tuning.trial import EncoderTrial, ForwardTrial, GradientTrial, Trial

_SPELLED_ROWS = 256
_ENCODER_VARIABLE = "BBT_IPT_SENTENCE_MODEL"


def prepare_trial(job: Job, shots: Shots, compute: Compute, work: Path | None) -> Trial:
    """The clock starts once the model is loaded. `work` is a folder for what a resumed run needs."""
    if job.row.needs == "encoder":
        encoder = compute.sentence_encoder(job.settings.probe_model)
        framing = job.task.framing("{text}", job.settings.max_tokens, in_words=job.settings.edition > 1)
        return EncoderTrial(**vars(_trial(job, shots, framing, encoder.info, Meter())), encoder=encoder)
    backend, meter = job.backend(compute), Meter()
    if work:
        folders.note_model(work, backend.info)
    if job.row.needs_model:
        forward, model = _forward_trial(job, shots, Recent(backend), meter), compute.local(job.default_model)
        return GradientTrial(**vars(forward), model=model, checkpoint=work and work / "descent" / "state.safetensors")
    return _forward_trial(job, shots, Recent(Journal(backend, work, meter)), meter)


def _trial(job: Job, shots: Shots, framing: Framing, info: ModelInfo, meter: Meter) -> Trial:
    train = FramedRows(framing, shots.train)
    dev = FramedRows(framing, shots.to_choose_on(by_label=framing.kind == "classification"))
    return Trial(settings=job.settings, train=train, dev=dev, metric=job.task.metric, meter=meter, info=info)


def _forward_trial(job: Job, shots: Shots, backend: Backend, meter: Meter) -> ForwardTrial:
    settings, subspace = job.settings, job.subspace_for(backend.info)
    trial = _trial(job, shots, job.framing(backend, subspace), backend.info, meter)
    warn_if_unreadable(backend.spell(trial.train.texts[:_SPELLED_ROWS]), backend.info.name)
    calibrate = bool(settings.calibrate) and job.task.kind == "classification"
    evaluator = Evaluator(
        backend=backend,
        train=trial.train,
        dev=trial.dev,
        metric=trial.metric,
        loss_name=settings.loss,
        calibrate=calibrate,
        meter=meter,
        score_function=job.score_function,
        centring=float(calibrate),
    )
    return ForwardTrial(
        **vars(trial),
        evaluator=evaluator,
        prompt_length=settings.prompt_length or (subspace and subspace.prompt_length) or DEFAULT_PROMPT_LENGTH,
        learned=subspace,
        make_optimizer=make_optimizer if job.own_optimizer is None else partial(Custom, job.own_optimizer),
        init=job.init,
        callback=job.callback,
    )


def readout_encoder(settings: RunSettings, compute: Compute) -> tuple[SentenceEncoder | None, list[str]]:
    """The encoder, and a note if the default one can't be had. One that was named must be."""
    name = settings.sentence_model or os.environ.get(_ENCODER_VARIABLE) or SENTENCE_MODEL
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


def shortlists(job: Job, framing: Framing) -> bool:
    """A template that lists the labels would read differently with each shortlist."""
    lists_them = templates.OPTIONS in templates.parse(framing.template)
    return bool(job.settings.readout) and len(framing.labels) > templates.MOST_LISTED_LABELS and not lists_them


def fit_untuned_readout(job: Job, trial: Trial, encoder: SentenceEncoder | None) -> UntunedFit | None:
    if not (job.settings.readout and isinstance(trial, ForwardTrial)):
        return None
    names = {
        STATE,
        *([] if shortlists(job, trial.train.framing) else [SCORES]),
        *([SENTENCE] if encoder else []),
        *([LIKENESS] if encoder and are_pairs(trial.train.texts) else []),
    }
    untouched: Adaptation = Prompts.none(trial.info.hidden_size)
    if job.settings.tune == "adapter":  # so that the search finds these rows' contexts ready
        untouched = subspace_of(trial).centre.untouched()
    return UntunedFit.of(FeatureReader(trial.evaluator.backend, untouched, encoder, names), trial.train, trial.dev)
