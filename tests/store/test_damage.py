"""Saved files that were damaged."""

import json
import operator
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.inference.tuned import Tuned
from bbt_ipt.store.runs import read_run
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt_cli.msf import show_subspace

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


def places(value, path=()):
    """Every field, and the first item of every list."""
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, own in inner:
        yield (*path, key)
        yield from places(own, (*path, key))


def corrupted(value):
    if isinstance(value, bool):
        return not value
    return value[::-1][:-1] if isinstance(value, str | list) else {} if isinstance(value, dict) else 0 if value else -1


def changed_documents(text):
    for *parents, last in places(json.loads(text)):
        for change in ("delete", "null", "retype", "corrupt"):
            document = json.loads(text)
            holder = reduce(operator.getitem, parents, document)
            value = holder[last]
            holder[last] = {"retype": 7 if isinstance(value, str) else str(value), "corrupt": corrupted(value)}.get(
                change
            )
            if change == "delete":
                del holder[last]
            yield (*parents, last, change), json.dumps(document)


def assert_right_or_one_line(use, expected, case):
    try:
        got = use()
    except BbtIptError as error:
        assert "\n" not in str(error), case
    else:
        np.testing.assert_array_equal(got, expected, err_msg=str(case))


@pytest.mark.parametrize("name", ["run.json", "predictions.json"])
def test_no_change_to_a_field_of_a_run_gives_a_wrong_answer_or_a_traceback(run, name):
    shutil.copytree(run, "run")
    compute = Compute()

    def use():
        tuned = Tuned(read_run("run"), compute)
        tuned.summary()
        return tuned.predict_proba(["the film was great"])

    expected = use()
    for case, text in changed_documents(Path("run", name).read_text()):
        Path("run", name).write_text(text)
        # Another name is another model, and would be looked for on the hub.
        if case[-2:] != ("name", "corrupt"):
            assert_right_or_one_line(use, expected, case)


@pytest.mark.parametrize("kind", ["subspace", "adapters"])
def test_no_change_to_a_field_of_a_subspace_gives_a_wrong_answer_or_a_traceback(kind, request):
    shutil.copytree(request.getfixturevalue(kind), "space")

    def use():
        subspace = load_subspace("space")
        show_subspace(bbt_ipt.inspect("space"))
        return np.append(subspace.decode(np.ones((1, subspace.dim))).values, [subspace.dim, subspace.prompt_length])

    expected = use()
    for case, text in changed_documents(Path("space/subspace.json").read_text()):
        Path("space/subspace.json").write_text(text)
        assert_right_or_one_line(use, expected, case)


@pytest.mark.parametrize(
    ("field", "value"),
    [("framing.words", ["a", "a"]), ("calibration.temperature", 0), ("framing.max_tokens", "256"), ("cost", None)],
)
def test_a_released_run_names_its_bad_field(field, value, task, cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-1", "run")
    document, (*parents, last) = json.loads(Path("run/run.json").read_text()), field.split(".")
    reduce(operator.getitem, parents, document)[last] = value
    Path("run/run.json").write_text(json.dumps(document))
    cli("predict", "run", task, fails=field)


@given(st.data())
def test_any_changed_byte_of_a_tensor_file_is_noticed_or_harmless(tmp_path, data):
    arrays, path = {"a": np.arange(6.0).reshape(2, 3), "b": np.ones(2, np.float32)}, tmp_path / "a.safetensors"
    files.write_arrays(path, arrays, {"done": 3})
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    if files.is_whole(path):
        np.testing.assert_equal(files.read_arrays(path), (arrays, {"done": 3}))
