"""Files as people save them give the rows of a clean file, or a message."""

import json
from pathlib import Path

import datasets
import openpyxl
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.tasks import tables
from bbt_ipt.tasks.cells import as_label, clean_text
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.suites import find_tasks, read_split

CLEAN = [("Fine, thanks", "None"), ("Café; closed", "NA"), ('Said "no"', "01"), ("Plain", "true")]
CSV = 'text,label\n"Fine, thanks",None\nCafé; closed,NA\n"Said ""no""",01\nPlain,true\n'
TSV = 'text\tlabel\nFine, thanks\tNone\nCafé; closed\tNA\nSaid "no"\t01\nPlain\ttrue\n'
OBJECTS = [{"text": text, "label": label} for text, label in CLEAN]
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, **options):
    return [(row["input"], row["output"]) for row in bbt_ipt.inspect(path, rows=True, **options)["rows"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("bom.csv", "\ufeff" + CSV),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("cr.csv", CSV.replace("\n", "\r")),
        ("unended.csv", CSV.rstrip()),
        (
            "semicolons.csv",
            'text;label\nFine, thanks;None\n"Café; closed";NA\n"Said ""no""";01\nPlain;true\n',
        ),
        ("declared.csv", "sep=,\n" + CSV),
        ("tabs.csv", TSV),
        ("empty-rows.csv", "\n" + CSV.replace("\n", "\n\n,\n")),
        ("title.csv", "Survey, spring\nText\n\n" + CSV),
        ("padded-title.csv", "Survey,\n,\n" + CSV),
        ("header.csv", CSV.replace("text,label", " TEXT , Label ")),
        ("trailing.csv", CSV.replace("\n", ",,\n")),
        ("extra.csv", "".join(f"{n or 'id'},{line},x\n" for n, line in enumerate(CSV.splitlines()))),
        ("spaces.csv", CSV.replace(",NA", ", NA\u00a0")),
        ("decomposed.csv", CSV.replace("é", "e\u0301")),
        ("twice.csv", CSV.replace("Plain", "text,label\nPlain")),
        ("bare.tsv", TSV),
        ("quoted.tsv", TSV.replace('Said "no"', '"Said ""no"""')),
        ("clean.jsonl", JSONL),
        ("messy.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"true"', "true")),
        ("lines.json", JSONL),
        ("list.json", json.dumps(OBJECTS, indent=2)),
        ("wrapped.json", json.dumps({"version": "1", "data": OBJECTS})),
        ("columns.json", json.dumps({key: [row[key] for row in OBJECTS] for key in OBJECTS[0]})),
        ("UPPER.CSV", CSV),
    ],
)
def test_variants_give_the_clean_rows(name, content):
    assert read(write(name, content)) == CLEAN


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_then_read(encoding):
    path = write("rows.csv", CSV.encode(encoding))
    with pytest.raises(BbtIptError, match="encoding="):
        read(path)
    assert read(path, encoding=encoding) == CLEAN


@pytest.mark.parametrize(
    "texts",
    [
        ['"Open', "middle", 'close"'],
        ['"Quoted" start', "b"],
        ['"', "b"],
        ['"Whole"', 'a "bare" one'],
    ],
)
def test_bare_quotes_in_a_tsv_stay(texts):
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert [text for text, _ in read(write("bare.tsv", content))] == texts


def test_json_numbers_stay_as_typed():
    content = '{"text": "a\u2028b", "label": 1.10}\n{"text": "c", "label": 1}\n'
    assert read(write("rows.jsonl", content)) == [("a\u2028b", "1.10"), ("c", "1")]


cells = st.text(st.sampled_from(list('ab ,;"\n\té👍|=\u2028')), min_size=1, max_size=8).filter(as_label)


@given(rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=5), delimiter=st.sampled_from(",;"))
def test_what_a_csv_writer_wrote_is_read_back(rows, delimiter):
    path = tiny.write_csv(Path("any.csv"), [{"text": t, "label": label} for t, label in rows], delimiter=delimiter)
    assert read(path) == [(clean_text(text), as_label(label)) for text, label in rows]


@given(content=st.text('text,label\n"\t;{}[]:1', max_size=40), suffix=st.sampled_from(tables.SUFFIXES))
def test_any_content_gives_a_task_or_one_line(content, suffix):
    try:
        assert load_task(write(f"any{suffix}", content)).pool
    except BbtIptError as error:
        assert "\n" not in str(error)


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Exported in spring", "by the shop"])
    sheet = book.create_sheet("data")
    for row in [["Survey"], [], ["Text", "Label"], *CLEAN[:2], [], [CLEAN[2][0], 1], ["Plain", True]]:
        sheet.append(row)
    sheet["B7"].number_format = "00"
    book.save("rows.xlsx")
    assert read("rows.xlsx") == CLEAN


def labelled_dataset():
    features = datasets.Features(
        {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=["neg", "pos"])}
    )
    return datasets.Dataset.from_dict({"sentence": list("abcdefgh"), "label": [0, 1] * 4}, features)


def test_class_label_names_in_parquet_and_saved_data_sets():
    data = labelled_dataset()
    data.to_parquet("rows.parquet")
    data.save_to_disk("saved")
    assert read("rows.parquet") == read("saved") == list(zip("abcdefgh", ["neg", "pos"] * 4, strict=True))


@pytest.mark.parametrize(
    ("address", "expected"),
    [("hf:owner/name/config", ("owner/name", "config")), ("hf:glue/sst2", ("glue", "sst2"))],
)
def test_a_hub_data_set_with_hidden_test_labels(monkeypatch, address, expected):
    data = labelled_dataset()
    hidden = datasets.Dataset.from_dict({"sentence": ["z"], "label": [-1]}, data.features)

    def load_dataset(*name):
        if name != expected:
            raise FileNotFoundError(name)
        return datasets.DatasetDict(train=data, validation=data.select([0, 1]), test=hidden)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    task = load_task(address)
    assert (task.labels, len(task.pool), len(task.test)) == (("neg", "pos"), 6, 2)
    with pytest.raises(BbtIptError, match="Cannot load the data set"):
        load_task("hf:no/such/thing")


def test_crossfit_files_load_as_they_are():
    for seed in (13, 100):
        for part in ("train", "dev", "test"):
            write(
                f"suite/qa/qa_32_{seed}_{part}.tsv",
                "".join(f'"{part} {seed} {n}\tfirst {n}\tsecond\n' for n in range(9)),
            )
    task = load_task("suite/qa", seed=100)
    assert (task.name, task.kind) == ("qa", "generation")
    assert task.test[0].key == ('"test 100 0', ("first 0", "second"), ())
    assert list(map(set, draw_shots(task, 16, 0)[:2])) == [set(task.pool), set(task.dev)]
    assert list(find_tasks("suite")) == list(find_tasks("suite/qa")) == ["qa"]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (lambda n: ["a", "b"], "classification"),
        (lambda n: ["a", "b", str(n)], "choice"),
        (lambda n: [], "classification"),
    ],
)
def test_metaicl_files(options, kind):
    for part in ("train", "test"):
        rows = [{"task": "t", "input": f"{part} {n}", "output": "ab"[n % 2], "options": options(n)} for n in range(6)]
        write(f"t_16_13_{part}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    task = load_task("t_16_13_train.jsonl")
    assert (task.name, task.kind, len(task.pool), len(task.test)) == ("t", kind, 6, 6)


def test_options_survive_a_data_frame():
    frame = datasets.Dataset.from_list(tiny.questions()).to_pandas()
    assert load_task(frame).pool == load_task(tiny.questions()).pool


def test_pairs_and_named_columns():
    path = write("pairs.csv", "A,B,Verdict\none,two,x\n")
    assert read(path, text_columns=["a", "b"], label_column="verdict") == [("a: one [SEP] b: two", "x")]
    assert read(write("nli.csv", "premise,hypothesis,label\np,h,x\n")) == [("premise: p [SEP] hypothesis: h", "x")]


GOOD = "text,label\n" + "".join(f"row {n},{['up', 'down'][n % 2]}\n" for n in range(10))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.jsonl", "\n", "is empty"),
        ("a.json", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\na,x\nb,x\n", "only the label 'x'"),
        ("a.csv", GOOD + "lost,\n", "line 12 has no label"),
        ("a.csv", "text,label\n,up\n,down\n", "has no text in"),
        ("a.csv", GOOD + "more,Up\n", "line 12 .* case or a full stop"),
        ("a.csv", GOOD + "more,up.\n", "line 12 .* case or a full stop"),
        ("a.csv", GOOD + "one, two,up\n", "line 12 has more cells"),
        ("a.csv", GOOD + '"open,up\nnext,down\n', "line 12 cannot be read"),
        ("a.csv", "foo,bar\n1,2\n", "text_columns="),
        ("a.csv", "text,bar\n1,2\n", "label_column="),
        ("a.csv", "text,label,label\n1,2,3\n", "two columns named"),
        (
            "a.csv",
            "text,label\n" + "".join(f"t{n},l{n // 2}\n" for n in range(1100)),
            "over the limit of 500",
        ),
        ("a.jsonl", JSONL + "{broken\n", "line 5 is not valid JSON"),
        ("a.jsonl", JSONL + "[1]\n", "line 5 is not an object"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "x"}\n', "half of a Unicode pair"),
        (
            "a.jsonl",
            '{"text": "a", "label": "z", "options": ["x", "y"]}\n{"text": "b", "label": "v", "options": ["v", "w"]}',
            "line 1 .* not among its options",
        ),
        ("a.xlsx", "not a zip", "not a workbook"),
        ("a.parquet", "nothing", "not a Parquet file"),
        ("a.docx", "x", "unknown file type"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_get_their_own_message(name, content, message):
    with pytest.raises(BbtIptError, match=message):
        load_task(write(name, content))


def test_forms_of_a_label_are_one_and_a_lone_form_stays():
    path = write("a.csv", GOOD + "wide,ｕｐ\nsquare,m²\nsquared,m²\n")
    assert load_task(path).labels == ("down", "m²", "up")
    assert read(path)[-3] == ("wide", "up")


def test_labels_that_differ_by_case_can_be_meant(caplog):
    path = write("a.csv", GOOD.replace("down", "UP"))
    assert len(read(path)) == 10
    assert "differ only by case" in caplog.text
    assert load_task(path, options=ReadOptions(label_words={"up": "rise", "UP": "state"})).labels == ("UP", "up")


def test_a_test_label_absent_from_training():
    with pytest.raises(BbtIptError, match=r"test.csv, line 2 has the label 'sideways'"):
        load_task(write("a.csv", GOOD), write("test.csv", "text,label\nx,sideways\n"))


def test_test_rows_that_were_trained_on_are_reported(caplog):
    load_task(write("a.csv", GOOD), write("test.csv", "text,label\nrow 0,up\nnew,up\n"))
    assert "1 test rows" in caplog.text


def test_limits_on_size_and_rows(monkeypatch):
    with Path("huge.csv").open("wb") as file:
        file.truncate(tables.MOST_BYTES + 1)
    with pytest.raises(BbtIptError, match="over the limit of 1,000 MB"):
        load_task("huge.csv")
    monkeypatch.setattr("bbt_ipt.tasks.rows.MOST_ROWS", 5)
    with pytest.raises(BbtIptError, match="over the limit of 5 rows"):
        load_task(write("a.csv", GOOD))


def test_labels_that_need_words(caplog):
    path = write("a.csv", GOOD.replace("up", "1").replace("down", "0"))
    load_task(path)
    assert "label_words=" in caplog.text
    caplog.clear()
    assert load_task(path, options=ReadOptions(label_words={0: "bad", 1: "good"})).label_words == {
        "0": "bad",
        "1": "good",
    }
    assert "label_words=" not in caplog.text
    with pytest.raises(BbtIptError, match="names '2'"):
        load_task(path, options=ReadOptions(label_words={2: "odd"}))


def test_held_out_rows_share_no_text_with_the_pool():
    task = load_task(tiny.reviews(40) * 2)
    assert len(task.test) == 16
    assert not {row.text for row in task.test} & {row.text for row in task.pool}


@given(shots=st.integers(1, 20), seed=st.integers(0, 99), rare=st.integers(2, 40))
def test_shots_are_seeded_balanced_and_disjoint(shots, seed, rare):
    rows = [{"text": f"t{n}", "label": "rare" if n < rare else "common"} for n in range(rare + 50)]
    task = load_task(rows, test := [{"text": "new", "label": "rare"}])
    train, dev, _ = draw_shots(task, shots, seed)
    assert (train, dev) == draw_shots(load_task(rows[::-1], test), shots, seed)[:2]
    assert not set(train) & set(dev)
    assert [sum(row.outputs == (label,) for row in train) for label in ("rare", "common")] == [
        min(shots, rare),
        shots,
    ]
    assert len(dev) == len(train) or rare < 2 * shots


def test_msf_and_ist_draw_different_rows_of_a_large_pool():
    task = load_task(tiny.reviews(200))
    seen, later = draw_shots(task, 16, 0, for_msf=True), draw_shots(task, 16, 3)
    assert not set(seen.train + seen.dev) & set(later.train + later.dev)
    assert later != draw_shots(task, 16, 4)


def test_manifests_and_splits():
    write("data/a.csv", GOOD.replace("text", "body"))
    write(
        "data/suite.toml",
        '[tasks.mine]\nsource = "a.csv"\ntext_columns = "body"\nlabel_words = { up = "good" }\n',
    )
    task = find_tasks("data/suite.toml")["mine"].load()
    assert (task.name, task.label_words) == ("mine", {"up": "good"})
    assert len(find_tasks("hub")) == 25
    with pytest.raises(BbtIptError, match="source must be given"):
        find_tasks(write("bad.toml", '[tasks.x]\npath = "a.csv"\n'))
    write("mistyped/train.csv", GOOD)
    write("mistyped/task.toml", "labels = 3")
    with pytest.raises(BbtIptError, match="labels must be a list"):
        load_task("mistyped")
    with pytest.raises(BbtIptError, match="both sides"):
        read_split(write("split.json", '{"train": ["a"], "test": ["a"]}'))
