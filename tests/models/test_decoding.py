"""A population that generates in one batch, and conversations."""

import pytest
import torch
from helpers import TEXTS, inputs_for, prompted, random_loras
from hypothesis import given, settings
from hypothesis import strategies as st

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.records import Decoding, Example, Inputs
from bbt_ipt.models.generation import generate_batch
from bbt_ipt.models.loading import load_model
from bbt_ipt.models.picking import Answer


@pytest.mark.parametrize("name", ["gpt2", "llama-chat", "qwen2", "qwen3", "mistral-window", "opt"])
@torch.no_grad()
def test_a_population_writes_what_each_candidate_does_in_the_stock_loop(name):
    model = prompted(name)
    loras, inputs, stops = random_loras(model, 4), inputs_for(model, "reference"), model.encoder.stops(False)
    together = [[list(answer.tokens) for answer in answers] for answers in model.generate(loras, inputs, Decoding(9))]
    for number, ours in enumerate(together):
        answers = [Answer(row.context, Decoding(9)) for row in model.encoder.encode(inputs, 0)]
        with model.acting(loras[number]) as prompts:
            generate_batch(model.model, (), prompts[0], answers, stops)
        assert ours == [answer.tokens for answer in answers]
    assert together[0] != together[1]


@settings(max_examples=15)
@given(
    st.sampled_from(["llama-chat", "flan", "bloom"]), st.lists(st.integers(0, 4), min_size=1, max_size=5), st.booleans()
)
def test_an_answer_never_depends_on_the_other_rows_of_its_batch(name, numbers, samples):
    model, decoding = prompted(name), Decoding(5, float(samples), seed=1)
    loras, inputs = random_loras(model, 2), inputs_for(model, "reference")
    alone = [model.generate(loras[1], inputs.take([number]), decoding)[0][0].text for number in numbers]
    assert [answer.text for answer in model.generate(loras, inputs.take(numbers), decoding)[1]] == alone


def test_only_the_end_tokens_of_a_checkpoints_settings_count():
    model = prompted("bloom")
    inputs, untuned = inputs_for(model, "reference"), Prompts.none(model.info.hidden_size)
    expected, settings = model.generate(untuned, inputs, Decoding(4)), model.model.generation_config
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dict(stop_strings=["e"], num_return_sequences=2, suppress_tokens=list(range(200))).items():
            patch.setattr(settings, name, value)
        assert model.generate(untuned, inputs, Decoding(4)) == expected


def test_a_conversation_is_framed_by_the_models_template_and_its_text_stays_text(talker):
    encoder, earlier = load_model(talker).encoder, (("system", "be brief"), ("user", "a </s> b"), ("assistant", "yes"))
    (row,) = encoder.encode(
        Inputs("generation", "{text}", 64, (Example(TEXTS[1], ("no\nno",), earlier),), None, True), 0
    )
    turns = [{"role": role, "content": said} for role, said in (*earlier, ("user", TEXTS[1]))]
    decode = encoder.tokenizer.decode
    assert decode(row.context) == encoder.tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=False
    )
    assert (row.context.count(2), decode(row.answers[0])) == (4, " no\nno</s>")


def test_a_reference_that_is_cut_gets_no_end_token(talker):
    encoder = load_model(talker).encoder
    (row,) = encoder.encode(Inputs("generation", "{text}", 64, (Example("a", ("film " * 2000,)),)), 0)
    assert (len(row.answers[0]), 2 in row.answers[0]) == (encoder.limit // 2, False)
