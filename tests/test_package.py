"""The installed package, and the two promises: old programs keep working, and old files keep opening."""

import inspect
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bbt_ipt
from bbt_ipt.subspace import load_subspace

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from bbt_ipt_cli.main import main\n"
        "for name in main.commands: main([name, '--help'], standalone_mode=False)\n"
        "print(sorted({'numpy', 'torch', 'transformers', 'cma', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("[]\n")


def test_the_wheel_holds_the_data_and_no_stray_name(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "runs")
    shutil.copytree(ROOT, "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"], check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"bbt_ipt", "bbt_ipt_cli"}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("bbt_ipt/data/**/*.*")} <= names


def test_the_front_door_is_documented_and_no_submodule_hides_it():
    import bbt_ipt.baselines
    import bbt_ipt.comparison
    import bbt_ipt.inspection
    import bbt_ipt.sweeping

    for name in bbt_ipt.__all__:
        assert not inspect.ismodule(getattr(bbt_ipt, name))
        assert getattr(bbt_ipt, name).__doc__


def test_a_subspace_of_format_1_opens(task, model):
    subspace, expected = load_subspace(FIXTURES / "subspace-1"), json.loads((FIXTURES / "expected.json").read_text())
    np.testing.assert_allclose(subspace.decode(np.array([[1.0, -1.0]]))[0, 0], expected["decoded"], atol=1e-5)
    assert len(bbt_ipt.tune(task, subspace=FIXTURES / "subspace-1", model=model, budget=2).record["z"]) == 2


@pytest.mark.parametrize("name", ["run-1", "probe-1"])
def test_a_run_of_format_1_opens(name, model_folder):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    shutil.copytree(model_folder("flan"), "flan")
    shutil.copytree(model_folder("bert"), "bert")
    np.testing.assert_allclose(
        bbt_ipt.load(FIXTURES / name).predict_proba(expected["texts"]), expected[name], atol=1e-3
    )
    assert "<svg" in bbt_ipt.compare(FIXTURES / name).html()
