"""Saved files that were damaged."""

import shutil
from pathlib import Path

import pytest

DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "changed": lambda data: data.replace(b'"model"', b'"other"') if data[:1] == b"{" else data[:-4] + b"\1\2\3\4",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["space/subspace.json", "space/subspace.safetensors", "run/run.json", "run/prompt.safetensors"]
)
def test_damaged_files(task, subspace, cli, name, damage):
    shutil.copytree(subspace, "space")
    cli("ist", task, "--subspace", "space", "--budget", 1, "--out", "run")
    Path(name).write_bytes(DAMAGE[damage](Path(name).read_bytes()))
    cli(
        *(["predict", "run", task] if name.startswith("run") else ["ist", task, "--subspace", "space"]),
        fails="damaged",
    )


def test_a_newer_format_asks_for_an_upgrade(task, cli):
    Path("run.json").write_text('{"format": 99}')
    cli("predict", ".", task, fails="Upgrade bbt-ipt")
