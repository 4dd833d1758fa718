"""The card that goes with a subspace."""

from bbt_ipt.core.markup import fenced, markdown, markdown_table
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.subspaces.record import SubspaceRecord

_LICENCES = """The subspace holds no row of these tasks, and their labels are the work of their authors. Licences
differ by task. Some public data sets are licensed for research only: check those below before any other use."""
_OF_PROMPTS = """Scores are on the few dev rows that also selected the prompts, so they flatter. Except in the plain
recipe, each label's mean score is taken out first."""
_OF_ADAPTERS = """Each task's code was fitted on the linearized model, and is scored on the real one.
Scores are on at most 16 dev rows of at most four labels, so only their mean says much."""


_OF_LORAS = """Tasks are scored on a few dev rows. A style is scored on four requests that training never saw: its
answers are set against the style's function of the untuned ones, by chrF. The requests are model-written."""


def _examples(record: SubspaceRecord) -> str:
    shown = [(task.name, *task.example) for task in record.tasks if task.example]
    if not shown:
        return ""
    rows = [[name, answer.replace("\n", " ⏎ ")] for name, _, _, answer in shown]
    _, request, before, _ = shown[0]
    return f"""
## Before and after

A request, and the untuned model's answer:

{fenced(request)}

{fenced(before)}

Here is its answer with each style's code. Answers stop after 64 tokens, and ⏎ is a line break.

{markdown_table(["Style", "Answer"], rows)}
"""


def write_card(record: SubspaceRecord, settings: MsfSettings) -> str:
    tasks = record.tasks
    origin = f"{len(record.tasks)} tasks with the {settings.recipe} recipe"
    licences = _LICENCES * any(task.example is None for task in tasks)
    if record.prompt_length:
        kind = "A prompt"
        decoded = f"a soft prompt of {record.prompt_length} tokens"
        scoring = _OF_PROMPTS
        columns = {"Own prompt": "own_score", "Reconstructed": "reconstructed_score"}
    elif record.kind == "lora":
        kind = "A LoRA"
        decoded = "a plain LoRA in every layer"
        scoring = _OF_LORAS
        origin = f"{len(tasks)} styles and tasks, in {settings.steps} steps of backprop"
        columns = {"Untuned": "start_score", "With its code": "reconstructed_score"}
    else:
        kind = "An adapter"
        decoded = "low-rank updates of the model's top layers"
        scoring = _OF_ADAPTERS
        origin = f"{len(tasks)} tasks"
        columns = {"Untuned": "start_score", "With its code": "reconstructed_score"}
    rows = [[t.name, t.kind, t.metric, *(f"{getattr(t, name):.1f}" for name in columns.values())] for t in tasks]
    skipped = "".join(f"\nSkipped: {markdown(name)}. {markdown(why)}\n" for name, why in record.skipped.items())
    notes = "\n\n".join(filter(None, (licences, scoring)))
    return f"""# {kind} subspace for {markdown(record.model.name)}

It decodes {record.dim} numbers into {decoded}. `bbt-ipt msf` learned it
from {origin}; `subspace.json` has every setting.

    bbt-ipt ist TASK --subspace THIS_FOLDER
{_examples(record)}
## Training tasks

{notes}

{markdown_table(["Task", "Kind", "Metric", *columns], rows)}
{skipped}"""
