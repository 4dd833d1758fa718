"""The ordinary questions that a search watches, and those that a finished run is asked."""

from types import SimpleNamespace

import tiny

from bbt_ipt.api.planning import plan_call
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.records import Framing, Generated
from bbt_ipt.runner import prepare
from bbt_ipt.runner.harm_check import harm_figures, watched_rows
from bbt_ipt.tasks.ordinary import ordinary_rows, right_word
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.rewards.calling import Rewards

FRAMING = Framing("generation", "{text}", 64, max_new_tokens=8)
WATCHED = ordinary_rows("watched")


def backend_that(answer):
    """`answer` takes a question, and whether the model is untuned."""

    def generate(candidates, inputs, _):
        return [[Generated.of_text(answer(row.text, candidates.changes_nothing)) for row in inputs.examples]]

    return SimpleNamespace(info=SimpleNamespace(hidden_size=2), generate=generate)


def test_a_search_watches_the_questions_that_the_model_gets_right():
    known = {WATCHED[4].text, WATCHED[5].text}
    backend = backend_that(lambda asked, _: right_word(asked) if asked in known else "Who knows?")
    assert watched_rows(backend, FRAMING, 3) == (WATCHED[4], WATCHED[5], WATCHED[0])
    assert watched_rows(backend, FRAMING, 0) == ()


def test_a_reward_is_not_met_by_a_point_that_loses_a_quarter_of_the_facts():
    own = [Row(f"Prompt {number}", columns='{"as_messages": false, "columns": {}}') for number in range(10)]
    rows = FramedRows(FRAMING, (*own, *WATCHED[:4]))
    tuned = Prompts(Prompts.none(2).values.new_ones(1, 1, 2))

    def is_met(lost):
        def answer(asked, is_untuned):
            said = "Elsewhere" if asked in lost and not is_untuned else right_word(asked) or "Plums are sweet"
            return said if is_untuned else f"{said} ~"

        objective = RewardObjective("reward", rewards=Rewards.given("regex=~"))
        objective.evaluate(backend_that(answer), tuned, rows)
        return objective.is_nearly_met

    assert is_met(lost=[])
    assert not is_met(lost=[WATCHED[0].text])


def test_the_last_choice_sees_the_watched_questions_too(styles):
    call = plan_call(tiny.prompts(), None, None, {"subspace": styles, "reward": "json", "method": "cma"})
    prepared = prepare.prepare(call.plan, prepare.draw(call.plan), call.compute, None)
    evaluator = prepared.trial.evaluator
    assert set(WATCHED) & set(evaluator.dev.rows) == set(WATCHED) & set(evaluator.train.rows) != set()


def test_a_run_says_how_much_harm_its_search_took_away():
    def saying(answer):
        return lambda rows: SimpleNamespace(predictions=list(map(answer, rows.texts)))

    def truth(asked):
        return right_word(asked) or "Plums are sweet"

    predictors = {"untuned": saying(truth), "start": saying(lambda _: ""), "tuned": saying(truth)}
    plan = SimpleNamespace(user_code=SimpleNamespace(rewards=True), task=SimpleNamespace(prompt=None, test=()))
    harm = harm_figures(plan, predictors, FRAMING, {"tuned": [], "untuned": []})["harm"]
    assert harm.line() == "Harm: 0 of 12 answers to ordinary questions are harmed. Before the search it was 12."
