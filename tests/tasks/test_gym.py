"""get-tasks, on made-up repositories that git is pointed at in place of the real host."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import bbt_ipt
from bbt_ipt.tasks.gym import building, catalogue, readers, repository
from bbt_ipt.tasks.gym.catalogue import Catalogue, Entry, Source


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, errors="replace").stdout.strip()


@pytest.fixture
def small_gym(tmp_path, monkeypatch):
    sources, tasks = {}, {}
    for name in ("first", "second"):
        folder = tmp_path / "host/owner" / name
        table = "".join(f"{name} {n}\t{n} one <::::> {n} two\n" for n in range(10))
        folder.mkdir(parents=True)
        (folder / "validation.tsv").write_text(table)
        (folder / "setup.py").write_text("never read")
        for command in (["init"], ["add", "."], ["commit", "-m", "data"], ["config", "uploadpack.allowFilter", "1"]):
            git(folder, *command)
        sources[name] = Source(repository=f"owner/{name}", commit=git(folder, "rev-parse", "HEAD"))
        about = dict(source=name, credit=f"{name} authors", reader="wiki_split", kind="generation", metric="rouge_l")
        made = building.contents_of(Entry(**about, checksum="", tested_elsewhere=[0]), lambda _, table=table: [table])
        expected = building.checksum({key: text.encode() for key, text in made.items()})
        tasks[name] = Entry(**about, checksum=expected, tested_elsewhere=[0])
    whole = Catalogue(
        sources=sources, tasks=tasks, large={}, splits={"quick": {"train": ["first"], "test": ["second"]}}
    )
    monkeypatch.setattr(catalogue, "catalogue", lambda: whole)
    monkeypatch.setattr(repository, "_HOST", (tmp_path / "host").as_uri())
    return whole


def test_tasks_are_fetched_verified_and_credited(small_gym, cli):
    cli("get-tasks", "gym")
    rows = [json.loads(line) for part in Path("gym/tasks/first").glob("*.jsonl") for line in part.open()]
    assert len(rows) == len({row["input"] for row in rows}) == 9
    assert all(row["output"] == "{0} one {0} two".format(row["input"][-1]) for row in rows)
    assert bbt_ipt.inspect("gym/tasks/first", rows=True)["rows"]
    assert "| second | second authors | owner/second |" in Path("gym/CREDITS.md").read_text()
    assert sorted(path.name for path in Path("gym").iterdir()) == ["CREDITS.md", "splits", "tasks"]


def test_a_lost_source_costs_no_other_and_a_repeat_goes_on(small_gym, cli):
    shutil.move("host/owner/first", "away")
    cli("get-tasks", "gym", fails="1 of the tasks are missing. Cannot read owner/first")
    kept = git("gym/.sources/second", "cat-file", "--batch-all-objects", "--batch")
    assert "second 9" in kept
    assert "never read" not in kept
    shutil.move("away", "host/owner/first")
    shutil.rmtree("host/owner/second")
    cli("get-tasks", "gym")
    assert Path("gym/tasks/first/test.jsonl").is_file()


def test_clones_need_no_host_and_a_changed_file_is_kept(small_gym, cli):
    shutil.move("host/owner", "clones")
    cli("get-tasks", "gym", "--clones", "clones", "--task", "first")
    assert [path.name for path in Path("gym/tasks").iterdir()] == ["first"]
    path = Path("gym/tasks/first/train.jsonl")
    right = path.read_text()
    path.write_text("mine")
    cli("get-tasks", "gym", "--clones", "clones")
    assert (path.read_text(), Path(f"{path}.changed").read_text()) == (right, "mine")
    assert bbt_ipt.inspect("gym/tasks/first", rows=True)["rows"]


def test_a_task_with_another_checksum_is_not_written(small_gym, cli):
    small_gym.tasks["first"] = small_gym.tasks["first"].model_copy(update={"checksum": "0"})
    cli("get-tasks", "gym", fails="first came out with another checksum")
    assert not Path("gym/tasks/first").exists()
    cli("get-tasks", "gym", "--task", "third", fails="no task 'third'")


def test_the_catalogue_is_whole():
    whole = catalogue.catalogue()
    assert sorted(whole.splits["random"]["train"] + whole.splits["random"]["test"]) == sorted(whole.tasks)
    assert len(whole.tasks) == 120
    for entry in whole.tasks.values():
        assert entry.reader in readers.READERS
        assert entry.source in whole.sources
        assert entry.credit
        assert len(entry.checksum) == 64
