"""The card that goes with a subspace."""

from bbt_ipt.core.markup import markdown, markdown_table
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.subspaces.record import SubspaceRecord

_OF_PROMPTS = """Scores are on the few dev rows that also selected the prompts, so they flatter. Except in the plain
recipe, each label's mean score is taken out first."""
_OF_ADAPTERS = """Each task's code was fitted on the linearized model, and is scored on the real one.
Scores are on at most 16 dev rows of at most four labels, so only their mean says much."""


def write_card(record: SubspaceRecord, settings: MsfSettings) -> str:
    tasks = record.tasks
    if record.prompt_length:
        kind, decoded, scoring = "A prompt", f"a soft prompt of {record.prompt_length} tokens", _OF_PROMPTS
        columns = {"Own prompt": "own_score", "Reconstructed": "reconstructed_score"}
    else:
        kind, decoded, scoring = "An adapter", "low-rank updates of the model's top layers", _OF_ADAPTERS
        columns = {"Untuned": "start_score", "With its code": "reconstructed_score"}
    rows = [[t.name, t.kind, t.metric, *(f"{getattr(t, name):.1f}" for name in columns.values())] for t in tasks]
    skipped = "".join(f"\nSkipped: {markdown(name)}. {markdown(why)}\n" for name, why in record.skipped.items())
    derived = f"\nMore tasks were derived from their texts, labelled by {markdown(settings.sentence_model)}.\n"
    return f"""# {kind} subspace for {markdown(record.model.name)}

It decodes {record.dim} numbers into {decoded}. `bbt-ipt msf` learned it
from {len(tasks)} tasks with the {settings.recipe} recipe; `subspace.json` has every setting.

    bbt-ipt ist TASK --subspace THIS_FOLDER

## Training tasks

The subspace holds no row of these tasks, and their labels are the work of their authors. Licences differ by
task. Some public data sets are licensed for research only: check those below before any other use.
{derived if settings.recipe_parts.splits else ""}
{scoring}

{markdown_table(["Task", "Kind", "Metric", *columns], rows)}
{skipped}"""
