"""Texts as token ids."""

import numpy as np
import pytest
import tiny
from helpers import (
    each_family,
    inputs_for,
    prompted,
    random_prompts,
)
from hypothesis import given
from hypothesis import strategies as st

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.records import Example, Inputs


def test_masked_models_refuse_generation():
    model = prompted("bert")
    with pytest.raises(UnusableTask, match="cannot generate"):
        model.log_probs(random_prompts(model), inputs_for(model, "reference"))


@each_family
@given(
    text=st.lists(
        st.sampled_from([*tiny.SPECIALS, "{text}", "{options}", "{mask}", "{0}", " good", "é"]),
        min_size=1,
        max_size=6,
    )
)
def test_users_text_stays_text(name, text):
    model, text = prompted(name), "".join(text)
    hostile, clean = model.encoder.encode(inputs_for(model, "one token", [text, "x"]), 0)
    assert [i for i in hostile.context if i < 5] == [i for i in clean.context if i < 5]
    assert text in model.encoder.tokenizer.decode(hostile.context) or len(text) > 64 - 10


@each_family
@pytest.mark.parametrize("max_tokens", [20, 5000])
def test_long_inputs_keep_both_ends_and_the_template(name, max_tokens):
    model = prompted(name)
    example = Example("yes" + " film" * 6000 + " no", ("good", "very bad"))
    inputs = Inputs("choice", "the trip: {text}\nOptions: {options}", max_tokens, (example,))
    (row,) = model.encoder.encode(inputs, 30)
    text = model.encoder.tokenizer.decode(row.context)
    assert row.shortened
    assert "the trip: yes film" in text
    assert "film no\nOptions: good, very bad" in text
    assert np.isfinite(LocalBackend(model).log_probs(random_prompts(model, 1, 30), inputs)).all()


def test_a_prompt_that_leaves_no_room_is_refused():
    model = prompted("gpt2")
    with pytest.raises(BbtIptError, match="no room"):
        model.log_probs(random_prompts(model, 1, 195), inputs_for(model, "one token"))
