"""The README's commands and the Python examples run on the real default models, and the manual's commands on tiny ones.

Sizes are cut, so that they take seconds.
"""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.core.settings import DEFAULT_MODEL
from bbt_ipt.models.loading import load_model
from bbt_ipt.msf import learning
from bbt_ipt.runner import harm_check, planning, sweep
from bbt_ipt.tuning.baking import lessons, questions
from bbt_ipt_cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ENCODERS = ("all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    parts = (shlex.split(part, comments=True) for line in lines for part in re.split(r"&&|\|", line))
    return [words[1:] for words in parts if words[:1] == ["bbt-ipt"]]


@pytest.fixture
def small(monkeypatch):
    plan, learn = planning.make_plan, learning.learn_subspace

    def small_job(task, settings, *rest, **more):
        small = dict(budget=min(getattr(settings, "budget", None) or 9, 9), steps=1, learning_rate=0.01)
        small["max_new_tokens"] = 3 if task.kind == "generation" else None
        small["shots"] = None if task.prompt else 1
        task = replace(task, prompt=task.prompt and task.prompt.splitlines()[0])
        settings = settings.changed(**{name: small[name] for name in small if small[name] and hasattr(settings, name)})
        return plan(replace(task, test=task.test[:6]), settings, *rest, **more)

    def small_msf(tasks, settings, *rest, **more):
        return learn(tasks, settings.changed(shots=1, steps=1), *rest, **more)

    for module in (planning, sweep):
        monkeypatch.setattr(module, "make_plan", small_job)
    monkeypatch.setattr(learning, "learn_subspace", small_msf)
    monkeypatch.setattr(harm_check, "_ORDINARY_TOKENS", 2)
    monkeypatch.setattr(lessons, "HELD_BACK", 1)
    monkeypatch.setattr(questions, "_QUESTION_TOKENS", 3)
    monkeypatch.setattr(questions.QuestionWriter, "about_the_whole", lambda *_: [])
    monkeypatch.setattr(questions.QuestionWriter, "ordinary", lambda *_: [f"Say {number}" for number in range(12)])
    monkeypatch.setattr(lessons, "wordings_for", lambda _: 1)


def test_the_readmes_commands(small, cli):
    samples = ROOT / "bbt_ipt/data/samples/support-tickets"
    rows = [json.loads(line) for line in (samples / "train.jsonl").read_text().splitlines()[:15]]
    Path("tickets.csv").write_text("text,label\n" + "".join(f'"{row["input"]}",{row["output"]}\n' for row in rows))
    Path("new.csv").write_text("text\nWhere is my parcel?\n")
    ran = [cli(*words) for words in commands(ROOT / "README.md")]
    assert len(ran) >= 7
    assert re.search("billing|delivery|technical", Path("labelled.csv").read_text())


@pytest.fixture
def readers_files(model_folder, talker, suite, run, rewarded):
    """What the manual takes its reader to have. A folder that is named like a hub model stands in for it."""
    stand_ins = {f"google/flan-t5-{size}": model_folder("flan") for size in ("small", "base", "large")}
    stand_ins |= {f"HuggingFaceTB/SmolLM2-{size}-Instruct": talker for size in ("135M", "360M", "1.7B")}
    stand_ins |= {f"sentence-transformers/{name}": model_folder("bert") for name in ENCODERS}
    stand_ins |= {"facebook/bart-base": model_folder("bart"), "my-tasks": suite, "gym/tasks": suite}
    for name, folder in stand_ins.items():
        shutil.copytree(folder, name)
    for name in ("gym/splits/random.json", "gym/splits/quick.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"train": ["moods", "colours"], "test": ["questions"]}))
    for seed, name in enumerate(("tickets", "more-tickets", "reviews", "checked", "new")):
        tiny.write_csv(Path(f"{name}.csv"), tiny.reviews(60, ("yes", "no"), seed))
    tiny.write_jsonl(Path("prompts.jsonl"), [row | {"city": "red"} for row in tiny.prompts()])
    for name in ("new", "checked"):
        tiny.write_jsonl(Path(f"{name}.jsonl"), [row | {"completion": "red"} for row in tiny.prompts(4)])
    Path("prompt.txt").write_text("The film was red.")
    signed = "def signed(completions):\n    return [float(text.endswith('Team')) for text in completions]\n"
    Path("checks.py").write_text(blocks(ROOT / "docs/rewards.md", "py")[0] + signed)
    return {"runs/tickets": run, "runs/orders": rewarded}


def needs_more(words):
    """Servers, clusters, downloads and the reports' sweeps have tests of their own."""
    is_served = {"serve", "--backend", "--workers", "runs/served", "basis"}.intersection(words)
    return bool(is_served) or any(word.startswith(("get-tasks", "experiments/reports/")) for word in words)


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if not all(map(needs_more, commands(page)))], ids=lambda page: page.name
)
def test_the_manuals_commands(small, readers_files, page, cli):
    runnable = [words for words in commands(page) if not needs_more(words)]
    written = {words[words.index("--out") + 1] for words in runnable if "--out" in words}
    for name in readers_files.keys() - written:
        shutil.copytree(readers_files[name], name)
    for words in runnable:
        cli(*words, stdin="Where is my parcel?\n")
    assert all(Path(name).exists() for name in written)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples(small, page):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert names["tuned"].predict(["Where is my parcel?"])[0] in names["tuned"].labels


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_link_in_the_docs_exists(page):
    for name, *arguments in commands(page):
        main.commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_flans_tokenizer_keeps_text_as_text_and_names_labels_it_cannot_spell(cli):
    encoder = load_model(DEFAULT_MODEL).encoder
    (row,) = encoder.encode(Inputs("choice", "{text}", 64, (Example("a </s> <extra_id_0> ＜/s＞", ("x", "y")),)), 0)
    assert [i for i in row.context if i == 1 or i >= 32000] == [1]
    Path("thumbs.csv").write_text("text,label\n" + "".join(f"t{n},{'👍👎'[n % 2]}\n" for n in range(10)))
    cli("ist", "thumbs.csv", fails="cannot tell the labels '👍', '👎' apart")


def test_flan_says_that_it_cannot_read_chinese(cli):
    Path("chinese.csv").write_text(
        "text,label\n" + "".join(f"我的包裹{'还' * n}没有到,{'ab'[n % 2]}b\n" for n in range(8))
    )
    assert "can't read 100% of the texts" in cli("baseline", "chinese.csv", "--method", "zero-shot").stderr
