"""Runs and subspaces in hub repositories."""

import json

import huggingface_hub
from helpers import lines


def test_hub_repositories(task, run, subspace, cli, monkeypatch):
    repositories = {"someone/space": subspace, "someone/run": str(run)}

    def download(repository, *files, **patterns):
        if repository not in repositories:
            raise OSError("404")
        return repositories[repository]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert (
        json.loads(cli("ist", task, "--subspace", "someone/space", "--budget", 1, "--json").stdout)["subspace"]["dim"]
        == 3
    )
    assert lines(cli("predict", "someone/run", task)) == lines(cli("predict", run, task))
    cli("predict", "someone/else", task, fails="neither a folder nor a hub repository")
