"""inspect."""

import json
from pathlib import Path

import numpy as np
from helpers import lines


def test_inspect_a_task(task, model, cli):
    facts = json.loads(cli("inspect", task, "--model", model, "--max-tokens", 8, "--json").stdout)
    assert (facts["kind"], facts["text_columns"], facts["label_column"]) == (
        "classification",
        ["text"],
        "label",
    )
    assert [(row["label"], row["pool"], row["test"]) for row in facts["labels"]] == [
        ("no", 24, 6),
        ("yes", 24, 6),
    ]
    assert 0 < facts["shortened"] < facts["of_rows"] == 60
    assert "- no\\n- yes" in cli("inspect", task, "--model", model).stdout
    assert len(lines(cli("inspect", task, "--rows"))) == 60


def test_inspect_draws_the_map_and_the_slice(subspace, run, cli):
    facts = json.loads(cli("inspect", subspace, run, "--plot", "map.svg", "--json").stdout)
    distances = {
        task["name"]: np.linalg.norm(np.subtract(task["code"], facts["runs"][0]["z"])) for task in facts["tasks"]
    }
    assert facts["runs"][0]["nearest"][0]["task"] == min(distances, key=distances.get)
    assert "reviews (surrogate)" in Path("map.svg").read_text()
    cli("inspect", run)
    assert Path(f"{run.name}-slice.png").read_bytes().startswith(b"\x89PNG")
