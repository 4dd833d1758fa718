"""The installed package."""

import inspect
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from bbt_ipt_cli.main import main\n"
        "for name in main.commands: main([name, '--help'], standalone_mode=False)\n"
        "print(sorted({'numpy', 'torch', 'transformers', 'cma', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("[]\n")


def test_the_wheel_holds_the_data_and_no_stray_name(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "runs", "experiments")
    shutil.copytree(
        ROOT, "source", ignore=lambda at, names: ignored(at, names) | ({"gym"} if at == str(ROOT) else set())
    )
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"], check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"bbt_ipt", "bbt_ipt_cli"}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("bbt_ipt/data/**/*.*")} <= names


def test_the_front_door_is_documented_and_no_submodule_hides_it():
    import bbt_ipt.reports.comparison
    import bbt_ipt.reports.inspection
    import bbt_ipt.runner.sweep

    for name in bbt_ipt.__all__:
        assert not inspect.ismodule(getattr(bbt_ipt, name))
        assert getattr(bbt_ipt, name).__doc__
