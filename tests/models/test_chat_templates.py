"""What is tuned on and predicted from has the ids that the chat template gives, thinking models included."""

import json
import shlex
from pathlib import Path

import families
import peft
import pytest
from families import ANSWER, KNOWN, NEW, OTHER_ANSWER, chats, said
from hypothesis import given
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.models.loading import load_encoder

TURNS = "{% for turn in messages %}<s>{{ turn.role }}\n"
TEMPLATES = {
    "plain": families.TEMPLATE,
    "the system prompt goes last": (
        "{% for turn in messages %}{% if turn.role == 'user' %}<s>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ turn.content }}<mask>"
        "{% elif turn.role == 'assistant' %}{{ turn.content }}</s>{% endif %}{% endfor %}"
    ),
    "it may think": TURNS
    + "{% if turn.role == 'assistant' and loop.last %}<think>{{ turn.reasoning_content }}</think>{% endif %}"
    "{{ turn.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
    "it always thinks": TURNS
    + "{{ turn.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}",
}
SMALL = dict(budget=4, max_new_tokens=40, kind="generation")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: families.save("llama", tmp_path_factory.mktemp("chat"), text) for name, text in TEMPLATES.items()}


@pytest.fixture(scope="module")
def encoders(folders):
    return {name: load_encoder(folder) for name, folder in folders.items()}


@given(
    st.sampled_from(list(TEMPLATES)),
    st.lists(st.text("ab .\n", min_size=1, max_size=9), min_size=1, max_size=5).filter(lambda texts: len(texts) % 2),
    st.booleans(),
)
def test_a_prompt_has_the_templates_ids(encoders, name, texts, has_system):
    encoder = encoders[name]
    messages = [{"role": "system", "content": "be fine"}] * has_system + said(*texts)
    *earlier, (_, text) = (tuple(turn.values()) for turn in messages)
    (row,) = encoder.encode(
        Inputs("generation", "{text}", 999, (Example(text, (), tuple(earlier)),), encoder.chat_frame), 0
    )
    wanted = encoder.tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert list(row.context) == wanted["input_ids"]


@pytest.mark.parametrize(
    ("name", "thought", "taught"),
    [
        ("it may think", "", "yes</s>"),
        ("it may think", "good", "<think>good</think>yes</s>"),
        ("it always thinks", "", "\n</think>\n\nyes</s>"),
    ],
)
def test_a_thought_is_taught_as_the_template_writes_it_and_left_out_of_predictions(encoders, name, thought, taught):
    encoder = encoders[name]
    frame = encoder.thinking_frame if thought else encoder.chat_frame
    inputs = Inputs("generation", "{text}", 999, (Example("a", ("yes",), thought=thought),), frame)
    ((answer,),) = (row.answers for row in encoder.encode(inputs, 0))
    assert (encoder.tokenizer.decode(answer), encoder.generated(answer, inputs).text) == (taught, "yes")
    assert encoder.is_before_the_answer(answer[:2], inputs) == (taught != "yes</s>")


def test_the_cards_requests_turn_thinking_off_as_the_run_did(folders):
    card = (bbt_ipt.tune(chats(), model=folders["it may think"], **SMALL).export("adapter") / "README.md").read_text()
    requests = [shlex.split(line)[-1] for line in card.replace("\\\n", " ").splitlines() if line.startswith("curl")]
    assert [json.loads(request)["chat_template_kwargs"]["enable_thinking"] for request in requests] == [False] * 2
    assert card.count("--generation-config vllm") == 1


def test_a_long_prompt_is_read_whole_and_one_past_the_context_is_marked(folders):
    tuned = bbt_ipt.baseline(chats(), method="zero-shot", model=folders["plain"], max_new_tokens=1)
    Path("long.txt").write_text("good" + " very" * 900 + "\ngood" + " very" * 1100)
    assert [row.get("shortened") for row in tuned.predict_file("long.txt")] == [None, True]


def exchanges(first, second):
    return [
        {"messages": said(text, first[0], **first[1]) + said(f"{text} yes", second[0], **second[1])} for text in KNOWN
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [row | {"label": True} for row in chats()[::2]] + [row | {"label": False} for row in chats(OTHER_ANSWER)[1::2]],
        chats(weight=1)[::2] + chats(OTHER_ANSWER, weight=0)[1::2],
        exchanges((ANSWER, {}), (OTHER_ANSWER, {"train": False})),
        exchanges((ANSWER, {}), (ANSWER[::-1], {})),
        [
            {"prompt": said(text), "chosen": said("", ANSWER)[1], "rejected": said("", OTHER_ANSWER)[1]}
            for text in KNOWN
        ],
    ],
    ids=["label false", "weight 0", "train false", "an earlier turn", "chosen"],
)
def test_each_answer_that_is_meant_is_learned_and_no_other(folders, rows):
    folder = folders["plain"]
    tuned = bbt_ipt.tune(rows, model=folder, **SMALL)
    loaded = peft.PeftModel.from_pretrained(families.as_users_load_it(folder), tuned.export("adapter"))
    assert sum(families.reply(loaded, folder, said(text)).startswith("Answer yes") for text in NEW) >= len(NEW) - 1
