"""Calls rewards with the keywords of TRL's GRPOTrainer, and checks what they return."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, cast

import numpy as np

from bbt_ipt.core import files, watchdog
from bbt_ipt.core.errors import BbtIptError, first_line, listed
from bbt_ipt.core.records import Generated
from bbt_ipt.core.user_files import load_function
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.rewards.built_in import Check, built_in, is_built_in, seconds_to_match
from bbt_ipt.tuning.rewards.deadline import Overdue, awaited_within, within
from bbt_ipt.tuning.rewards.identity import digest_of_file, digest_of_function

DEFAULT_SECONDS = 60.0
_LARGEST = 1e100
_WATCHDOGS_GRACE = 5.0
_KEPT = "The work so far is kept: mend it and add --resume."


@dataclass(frozen=True)
class Rewards:
    names: tuple[str, ...]
    functions: tuple[Callable[..., Any], ...]
    weights: tuple[float, ...]
    seconds: float = DEFAULT_SECONDS
    digest: str = ""
    """Of their code."""
    places: Mapping[Row, str] = field(default_factory=dict, repr=False)

    @classmethod
    def given(cls, rewards: Any, weights: Sequence[float] | None = None, seconds: float | None = None) -> Self:
        """From a function or a name, or a list of those."""
        rewards = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        if weights is not None and len(weights) != len(rewards):
            raise BbtIptError(f"--reward-weights has {len(weights)} numbers for {len(rewards)} rewards. Give one each.")
        names, functions = zip(*map(_named_function, rewards), strict=True)
        digest = files.digest(list(map(_digest, rewards)))
        return cls(names, functions, tuple(weights or [1.0] * len(names)), seconds or DEFAULT_SECONDS, digest)

    @property
    def are_built_in(self) -> np.ndarray:
        """Those are known to lie between 0 and 1."""
        return np.array([isinstance(function, _BuiltIn) for function in self.functions])

    def apart(self, rows: Sequence[Row], answers: Sequence[Generated]) -> np.ndarray:
        """[answers, rewards], with NaN where a reward does not apply."""
        values = np.full((len(rows), len(self.names)), np.nan)
        judged = [number for number, row in enumerate(rows) if row.columns]  # the others are ordinary questions of ours
        for reward in range(len(self.names)) if judged else ():
            values[judged, reward] = self._call(reward, [rows[n] for n in judged], [answers[n] for n in judged])
        return values

    def total(self, apart: np.ndarray) -> np.ndarray:
        """NaN where no reward applies."""
        return np.where(np.isnan(apart).all(-1), np.nan, np.nansum(apart * self.weights, -1))

    def _call(self, number: int, rows: Sequence[Row], answers: Sequence[Generated]) -> list[float]:
        name = self.names[number]
        try:
            values = self._attempt(number, rows, answers)
        except (Exception, Overdue, SystemExit) as error:
            if isinstance(error, BbtIptError):
                raise
            place = self._culprit(number, rows, answers)
            if isinstance(error, Overdue):
                raise BbtIptError(self._overdue(name, f" at {place}")) from error
            what = f"raised {type(error).__name__} ({first_line(error)})"
            raise BbtIptError(f"The reward {name} {what} at {place}. {_KEPT}") from error
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:40]
            raise BbtIptError(
                f"The reward {name} returned {got} for {len(answers)} completions, from {self._place(rows[0])} on. "
                f"It must return a list with a number for each. {_KEPT}"
            )
        numbers = list(map(_as_number, values))
        for row, value, number_given in zip(rows, values, numbers, strict=True):
            if number_given is None:
                shown = "a huge number" if isinstance(value, int) else repr(value)[:40]
                raise BbtIptError(
                    f"The reward {name} returned {shown} at {self._place(row)}. "
                    f"It must return a finite number of ordinary size, or None where it does not apply. {_KEPT}"
                )
        return cast(list[float], numbers)

    def _overdue(self, name: str, where: str = "") -> str:
        return (
            f"The reward {name} gave no answer in {self.seconds:g} s{where}. {_KEPT} --reward-timeout gives it longer."
        )

    def _attempt(self, number: int, rows: Sequence[Row], answers: Sequence[Generated]) -> Any:
        function = self.functions[number]
        if isinstance(function, _BuiltIn):
            return function.within(self.seconds, rows, answers)
        keywords = _keywords(rows, answers)
        parameters = inspect.signature(function).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        last_words = self._overdue(self.names[number])
        # Wherever the function goes, our own paths must keep their meaning.
        with chdir(Path.cwd()), watchdog.watched(2 * self.seconds + _WATCHDOGS_GRACE, last_words):
            values = within(self.seconds, lambda: function(**keywords))
            if inspect.iscoroutine(values):
                values = awaited_within(self.seconds, values)
        return values.tolist() if hasattr(values, "tolist") else values

    def _culprit(self, number: int, rows: Sequence[Row], answers: Sequence[Generated]) -> str:
        for row, answer in zip(rows, answers, strict=True):
            try:
                self._attempt(number, [row], [answer])
            except (Exception, Overdue, SystemExit):
                return f"{self._place(row)}, answered {listed([answer.text])}"
        return f"the {len(rows)} completions from {self._place(rows[0])} on"

    def _place(self, row: Row) -> str:
        return f"{self.places.get(row, 'the row')} ({listed([row.text])})"


def _as_number(value: Any) -> float | None:
    """NaN where the reward does not apply, which it says by None or NaN, as under TRL. None for anything unusable."""
    if value is None:
        return math.nan
    try:
        number = None if isinstance(value, str | bytes) else float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return None if number is None or abs(number) > _LARGEST else number


def _digest(reward: Any) -> str:
    if callable(reward):
        return digest_of_function(reward)
    if reward.startswith("schema="):
        return digest_of_file(Path(reward.removeprefix("schema=")))
    return reward if is_built_in(reward) else digest_of_file(Path(reward.rpartition(":")[0]))


@dataclass(frozen=True)
class _BuiltIn:
    check: Check

    def __call__(self, rows: Sequence[Row], answers: Sequence[Generated]) -> list[float | None]:
        """It judges the answers as users get them: without a thought, or white space around them."""
        columns = (json.loads(row.columns)["columns"] for row in rows)
        return [self.check(answer.text, cells) for answer, cells in zip(answers, columns, strict=True)]

    def within(self, seconds: float, rows: Sequence[Row], answers: Sequence[Generated]) -> list[float | None]:
        seconds_to_match.set(seconds)
        try:
            return self(rows, answers)
        except TimeoutError as error:
            raise Overdue from error


def _named_function(reward: Any) -> tuple[str, Callable[..., Any]]:
    if callable(reward):
        return getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__), reward
    if not isinstance(reward, str):
        raise BbtIptError(f"A reward is a function or its name, not {type(reward).__name__}.")
    if ".py" in reward and not is_built_in(reward):
        return reward, load_function(reward)
    return reward, _BuiltIn(built_in(reward))


def _keywords(rows: Sequence[Row], answers: Sequence[Generated]) -> dict[str, Any]:
    """Prompts that came as messages get their completions as messages."""
    told = [json.loads(row.columns) for row in rows]
    prompts = list[Any]()
    completions = list[Any]()
    for row, about, answer in zip(rows, told, answers, strict=True):
        messages = [{"role": role, "content": said} for role, said in (*row.earlier, ("user", row.text))]
        prompts.append(messages if about["as_messages"] else row.text)
        written = answer.completion
        completions.append([{"role": "assistant", "content": written}] if about["as_messages"] else written)
    names = {name for about in told for name in about["columns"]}
    return {name: [about["columns"].get(name) for about in told] for name in sorted(names)} | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(answer.tokens) for answer in answers],
        # A search has no schedule and keeps no log of completions.
        "trainer_state": SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def mean_reward(totals: np.ndarray) -> float:
    """Over the rows to which some reward applies."""
    applying = totals[~np.isnan(totals)]
    return float(applying.mean()) if len(applying) else 0.0
