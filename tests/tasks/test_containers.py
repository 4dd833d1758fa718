"""The same table gives the same rows, whatever holds it."""

import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Framing
from bbt_ipt.tasks.loading import load_task, rows_as_read
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.objects import Labelled
from bbt_ipt.tasks.unlabelled import rows_of_objects

ONE_TEXT = Framing("classification", "{text}", 64, text_columns=("text",))
TWO_TEXTS = Framing("classification", "{text}", 64, text_columns=("premise", "hypothesis"))
TEXTS = st.text("ab é好,;\"'1", min_size=1, max_size=8).map(lambda text: f"t{text}t")
LABELS = st.sampled_from([(0, 1, 12), ("a", "NA", "01"), (0.5, 1.5)])


def columns_of(values):
    """One column in every container. An array of strings can't hold a missing value."""
    frame = pd.DataFrame({"x": values})
    yield from (
        values,
        tuple(values),
        iter(values),
        np.array(values, dtype=object),
        frame["x"],
        frame,
        frame.to_numpy(),
    )
    yield from (frame.convert_dtypes()["x"], frame["x"].astype("category"), frame.set_index(frame.index[::-1])["x"])
    yield from (pa.array(values), datasets.Dataset.from_dict({"x": values})["x"])


def tables_of(texts, labels, folder):
    columns = {"text": texts, "label": labels}
    frame, records = pd.DataFrame(columns), [{"text": t, "label": y} for t, y in zip(texts, labels, strict=True)]
    yield from (columns, records, iter(records), frame, frame.convert_dtypes(), frame.to_dict(), pa.table(columns))
    yield from (frame.to_records(index=False), datasets.Dataset.from_dict(columns))
    yield from map(Labelled, columns_of(texts), columns_of(labels))
    yield Labelled(texts, np.array(labels, dtype=str if isinstance(labels[0], str) else float))
    yield tiny.write_csv(folder / "a.csv", records)
    yield tiny.write_csv(folder / "a.tsv", records, delimiter="\t")
    for name, content in (("a.json", json.dumps(records)), ("a.jsonl", "\n".join(map(json.dumps, records)))):
        (folder / name).write_text(content)
        yield folder / name
    frame.to_parquet(folder / "a.parquet")
    frame.to_excel(folder / "a.xlsx", index=False)
    yield from (folder / "a.parquet", folder / "a.xlsx")


@settings(max_examples=12)
@given(st.lists(st.none() | TEXTS, min_size=1, max_size=5), LABELS)
def test_every_container_and_file_gives_the_same_labelled_rows(texts, names):
    texts = ["first", *texts]
    labels = [names[n % len(names)] for n in range(len(texts))]
    expected = [{"input": t, "output": str(y)} for t, y in zip(texts, labels, strict=True) if t]
    with tempfile.TemporaryDirectory() as folder:
        for number, table in enumerate(tables_of(texts, labels, Path(folder))):
            assert list(rows_as_read(table, None, ReadOptions())) == expected, (number, type(table))


@settings(max_examples=12)
@given(st.lists(st.none() | TEXTS, max_size=4))
def test_every_container_gives_the_same_rows_to_predict(texts):
    for column in columns_of(texts):
        assert [row.text for row in rows_of_objects(column, ONE_TEXT)] == [text or "" for text in texts], type(column)


@pytest.mark.parametrize("missing", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT, np.ma.masked, pa.scalar(None)])
def test_every_missing_value_is_a_row_without_text(missing):
    assert [row.text for row in rows_of_objects(["a", missing], ONE_TEXT)] == ["a", ""]
    assert [row.text for row in rows_of_objects([missing, (missing, missing)], TWO_TEXTS)] == ["", ""]
    with pytest.raises(BbtIptError, match="row 2 has no label"):
        load_task(Labelled(["a", "b"], ["x", missing]))


@pytest.mark.parametrize("row", [{"text": "a lovely lamp"}, pd.Series({"id": 3, "text": "a lovely lamp"})])
def test_a_single_row_is_one_row(row):
    assert [own.text for own in rows_of_objects(row, ONE_TEXT)] == ["a lovely lamp"]


@pytest.mark.parametrize("empty", [[], {}, pd.DataFrame(), pd.DataFrame({"text": []}), np.empty((0, 1))])
def test_no_rows_give_no_predictions(empty):
    assert list(rows_of_objects(empty, ONE_TEXT)) == []


def test_numbers_and_truth_values_as_labels():
    texts = [f"text {n}" for n in range(12)]
    assert load_task(Labelled(texts, [0, 1, 0.0, np.float32(1)] * 3)).labels == ("0", "1")
    task = load_task(
        Labelled(texts, np.arange(12) % 2 == 0), options=ReadOptions(label_words={True: "good", False: "bad"})
    )
    assert task.framing("{text}", 8).words == ("bad", "good")


def test_texts_and_labels_of_different_lengths_are_refused():
    with pytest.raises(BbtIptError, match="the labels end after 1"):
        load_task(Labelled(["a", "b"], ["x"]))


def test_pairs_are_tuned_and_predicted_in_any_container(model):
    pairs, labels = zip(*(((row["text"], "the film"), row["label"]) for row in tiny.reviews(12)), strict=True)
    tuned = bbt_ipt.baseline(pairs, labels, method="calibrated", model=model)
    assert tuned.record["framing"]["text_columns"] == ("text 1", "text 2")
    np.testing.assert_array_equal(tuned.predict_proba(pairs), tuned.predict_proba(np.array(pairs)))
    assert load_task(Labelled(pd.DataFrame(pairs, columns=["ask", "reply"]), labels)).text_columns == ("ask", "reply")
