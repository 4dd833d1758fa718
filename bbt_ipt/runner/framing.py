"""What a job settles once its model is known: the subspace, and the wording of its rows."""

from dataclasses import replace
from heapq import nlargest

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing, ModelInfo
from bbt_ipt.core.templates import MOST_LISTED_LABELS, for_run
from bbt_ipt.runner.job import Job
from bbt_ipt.runner.planning import check_shape
from bbt_ipt.store.subspaces import shipped_adapters
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import MOST_NEW_TOKENS

_SPELLED_ANSWERS = 64
_ROOM_FOR_LONGER_ANSWERS = 1.25
_NONE_SHIPPED = (
    "No subspace is shipped for %s, so a random one is used. That needs a --budget in the thousands; "
    "`bbt-ipt msf` learns one that needs far less."
)
_KIND_NOT_SEEN = (
    "The subspace %s has seen no %s task, so the result may be worse than no prompt at all. "
    "Compare it with `bbt-ipt baseline --method zero-shot`."
)


def learned_subspace(job: Job, info: ModelInfo) -> Subspace | None:
    """None if there is none for the model that was in fact loaded."""
    subspace, settings = job.subspace, job.settings
    if job.init and not job.init.record.model.same_weights(info):
        raise BbtIptError(f"--init names a run of {job.default_model}, not of {info.name}. Leave out --model.")
    if settings.get("tune") == "adapter" and not (settings.subspace or job.init):
        subspace = None if settings.layers else shipped_adapters(info)
        if subspace is None or settings.dim not in (None, subspace.dim):
            log.info("No adapter subspace of that shape is shipped for %s, so a random one is used.", info.name)
            return None
    if subspace is None:
        return None
    if not settings.subspace and not subspace.model.same_weights(info):
        if job.row.searches:
            log.warning(_NONE_SHIPPED, info.name)
        return None
    subspace.check_model(info)
    if job.row.searches:
        check_shape(subspace, settings)
        if subspace.tasks and all(seen.kind != job.task.kind for seen in subspace.tasks):
            log.warning(_KIND_NOT_SEEN, subspace.name, job.task.kind)
    return subspace


def framing_of(job: Job, backend: Backend, subspace: Subspace | None) -> Framing:
    task, settings, info = job.task, job.settings, backend.info
    template, frame = settings.template, info.chat_frame
    if job.init and job.init.record.framing.kind == task.kind:
        earlier = job.init.record.framing
        template, frame = template or earlier.template, earlier.chat_frame
        task = replace(task, label_words=dict(zip(earlier.labels, earlier.words, strict=True)) | dict(task.label_words))
    elif subspace and subspace.record:
        frame = subspace.model.chat_frame or frame
        if len(task.labels) <= MOST_LISTED_LABELS:
            template = template or subspace.record.templates[task.kind]
    template = for_run(info, task.kind, len(task.labels), template, settings.instruction)
    framing = task.framing(template, settings.max_tokens, frame)
    if task.kind != "generation":
        return framing
    longest = nlargest(_SPELLED_ANSWERS, (row.outputs[0] for row in task.pool), key=lambda text: len(text.encode()))
    needed = int(_ROOM_FOR_LONGER_ANSWERS * max(backend.spell(longest).tokens)) + 2
    return replace(framing, max_new_tokens=min(MOST_NEW_TOKENS, needed))
