"""The card that goes with a subspace."""

from bbt_ipt.core.markup import markdown, markdown_table
from bbt_ipt.subspaces.record import SubspaceRecord


def write_card(record: SubspaceRecord) -> str:
    tasks = record.tasks
    rows = [[t.name, t.kind, t.metric, f"{t.own_score:.1f}", f"{t.reconstructed_score:.1f}"] for t in tasks]
    skipped = "".join(f"\nSkipped: {markdown(name)}. {markdown(why)}\n" for name, why in record.skipped.items())
    settings = record.settings
    derived = f"\nMore tasks were derived from their texts, labelled by {markdown(settings.sentence_model)}.\n"
    return f"""# A prompt subspace for {markdown(record.model.name)}

It decodes {record.dim} numbers into a soft prompt of {record.prompt_length} tokens. `bbt-ipt msf` learned it
from {len(tasks)} tasks with the {settings.recipe} recipe; `subspace.json` has every setting.

    bbt-ipt ist TASK --subspace THIS_FOLDER

## Training tasks

The subspace holds no row of these tasks, and their labels are the work of their authors. Licences differ by
task. Some public data sets are licensed for research only: check those below before any other use.
{derived if settings.recipe_parts.splits else ""}
Scores are on the few dev rows that also selected the prompts, so they flatter. Except in the plain
recipe, each label's mean score is taken out first.

{markdown_table(["Task", "Kind", "Metric", "Own prompt", "Reconstructed"], rows)}
{skipped}"""
