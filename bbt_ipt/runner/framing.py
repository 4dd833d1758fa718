"""What a plan settles once its model is known: the subspace, and the wording of its rows."""

from dataclasses import replace
from heapq import nlargest

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.errors import BbtIptError, UnusableTask, listed
from bbt_ipt.core.limits import MOST_NEW_TOKENS
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing, ModelInfo
from bbt_ipt.core.settings import CHAT_MODEL
from bbt_ipt.core.templates import MOST_LISTED_LABELS, for_run, for_writing
from bbt_ipt.core.thoughts import split_thought
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.planning import check_shape
from bbt_ipt.store.subspaces import shipped_for
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import FramedRows

_SPELLED_ANSWERS = 64
_CHECKED_ANSWERS = 256
_ROOM_FOR_LONGER_ANSWERS = 1.25
_NONE_SHIPPED = (
    "No subspace is shipped for %s, so a random one is used. That needs a --budget in the thousands; "
    "`bbt-ipt msf` learns one that needs far less."
)
_NO_STYLES = (
    "No subspace of styles is shipped for %s, so the search has %s. `bbt-ipt msf styles --model %s` learns one."
)
_MOST_UNWRITABLE_SHARE = 0.25
_KIND_NOT_SEEN = (
    "The subspace %s has seen no %s task, so the result may be worse than no prompt at all. "
    "Compare it with `bbt-ipt baseline --method zero-shot`."
)


def learned_subspace(plan: Plan, info: ModelInfo) -> Subspace | None:
    """None if there is none for the model that was in fact loaded."""
    subspace = plan.subspace
    settings = plan.settings
    if plan.init and not plan.init.record.model.same_weights(info):
        raise BbtIptError(f"--init names a run of {plan.default_model}, not of {info.name}. Leave out --model.")
    if plan.kind == "lora" and not (settings.subspace or plan.init or settings.dim):
        subspace = shipped_for(info, "lora")
        if subspace is None and not plan.task.prompt:
            instead = "only directions measured from the rows" if settings.measure else "a random one"
            log.warning(_NO_STYLES, info.name, instead, info.name)
    elif plan.kind == "adapter" and not (settings.subspace or plan.init):
        subspace = None if settings.layers else shipped_for(info, "adapter")
        if subspace is None or settings.dim not in (None, subspace.dim):
            log.info("No adapter subspace of that shape is shipped for %s, so a random one is used.", info.name)
            return None
    if subspace is None:
        return None
    if not settings.subspace and not subspace.model.same_weights(info):
        if plan.row.searches:
            log.warning(_NONE_SHIPPED, info.name)
        return None
    subspace.check_model(info)
    if plan.row.searches:
        check_shape(subspace, settings)
        if subspace.tasks and all(seen.kind != plan.task.kind for seen in subspace.tasks):
            log.warning(_KIND_NOT_SEEN, subspace.name, plan.task.kind)
    return subspace


def framing_of(plan: Plan, backend: Backend, subspace: Subspace | None) -> Framing:
    task = plan.task
    settings = plan.settings
    info = backend.info
    template = settings.template
    frame = info.chat_frame
    if plan.init and plan.init.record.framing.kind == task.kind:
        earlier = plan.init.record.framing
        template = template or earlier.template
        frame = earlier.chat_frame
        task = replace(task, label_words=dict(zip(earlier.labels, earlier.words, strict=True)) | dict(task.label_words))
    elif subspace and subspace.record:
        frame = subspace.model.chat_frame or frame
        if len(task.labels) <= MOST_LISTED_LABELS:
            template = template or subspace.record.templates[task.kind]
    template = for_run(info, task.kind, len(task.labels), template, settings.instruction)
    if frame and task.kind == "generation" and not plan.init:
        has_thoughts = any(row.thought or split_thought(row.outputs[0])[0] for row in task.pool if row.outputs)
        frame = for_writing(info.thinking_frame if has_thoughts and info.thinking_frame else frame)
    framing = task.framing(template, settings.max_tokens, frame)
    framing = replace(framing, system=_system_prompt(plan))
    if task.kind != "generation":
        return framing
    if task.prompt:
        framing = replace(framing, multiline=True)
    if settings.max_new_tokens or plan.user_code.rewards or task.prompt:
        return replace(framing, max_new_tokens=settings.max_new_tokens or framing.max_new_tokens)
    longest = nlargest(
        _SPELLED_ANSWERS, (row.thought + row.outputs[0] for row in task.pool), key=lambda text: len(text.encode())
    )
    needed = int(_ROOM_FOR_LONGER_ANSWERS * max(backend.spell(longest).tokens)) + 2
    return replace(framing, max_new_tokens=min(MOST_NEW_TOKENS, max(framing.max_new_tokens, needed)))


def _system_prompt(plan: Plan) -> str | None:
    """One that all the rows share becomes the run's, so that a bare text gets it too."""
    prompts = {row.earlier[0][1] if row.earlier and row.earlier[0][0] == "system" else None for row in plan.task.pool}
    if plan.settings.system and prompts != {None}:
        log.warning("Rows of %s have a system prompt of their own, and keep it in place of --system.", plan.task.name)
    return plan.settings.system or (prompts.pop() if len(prompts) == 1 else None)


def check_answers(plan: Plan, backend: Backend, rows: FramedRows) -> None:
    """Says what of the references this model can't learn."""
    answers = [row.outputs[0] for row in rows.rows[:_CHECKED_ANSWERS]]
    spelling = backend.spell(answers)
    name = backend.info.name
    lost = [answer for answer, is_writable in zip(answers, spelling.writable, strict=True) if not is_writable]
    if len(lost) > _MOST_UNWRITABLE_SHARE * len(answers):
        raise UnusableTask(
            f"{name} can't write {len(lost)} of {len(answers)} answers, such as {listed(lost[:1])}: its tokenizer "
            f"lacks some of their characters or line breaks. Use --model {CHAT_MODEL}, which can."
        )
    if lost:
        log.warning("%s can't write %d of %d answers, such as %s.", name, len(lost), len(answers), listed(lost[:1]))
    cut = sum(tokens >= spelling.longest_answer for tokens in spelling.tokens)
    if cut:
        log.warning(
            "%d answers are over %d tokens long, and are learned only up to there.", cut, spelling.longest_answer
        )
