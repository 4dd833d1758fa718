"""Calls rewards with the keywords of TRL's GRPOTrainer, and checks what they return."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from bbt_ipt.core.errors import BbtIptError, first_line, listed
from bbt_ipt.core.records import Generated
from bbt_ipt.core.user_files import load_function
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.rewards.built_in import built_in, is_built_in
from bbt_ipt.tuning.rewards.deadline import Overdue, within

DEFAULT_SECONDS = 60.0
_KEPT = "The work so far is kept: mend it and add --resume."


@dataclass(frozen=True)
class Rewards:
    names: tuple[str, ...]
    functions: tuple[Callable[..., Any], ...]
    weights: tuple[float, ...]
    seconds: float = DEFAULT_SECONDS
    places: Mapping[Row, str] = field(default_factory=dict, repr=False)

    @classmethod
    def given(cls, rewards: Any, weights: Sequence[float] | None = None, seconds: float | None = None) -> Self:
        """From a function or a name, or a list of those."""
        rewards = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        if weights is not None and len(weights) != len(rewards):
            raise BbtIptError(f"--reward-weights has {len(weights)} numbers for {len(rewards)} rewards. Give one each.")
        names, functions = zip(*map(_named_function, rewards), strict=True)
        return cls(names, functions, tuple(weights or [1.0] * len(names)), seconds or DEFAULT_SECONDS)

    def apart(self, rows: Sequence[Row], answers: Sequence[Generated]) -> np.ndarray:
        """[answers, rewards], with NaN where a reward does not apply."""
        return np.array([self._call(number, rows, answers) for number in range(len(self.names))]).T

    def total(self, apart: np.ndarray) -> np.ndarray:
        return np.nansum(apart * self.weights, -1)

    def _call(self, number: int, rows: Sequence[Row], answers: Sequence[Generated]) -> list[float]:
        name = self.names[number]
        try:
            values = self._attempt(number, rows, answers)
        except (Exception, Overdue, SystemExit) as error:
            if isinstance(error, BbtIptError):
                raise
            what = f"gave no answer in {self.seconds:g} s" if isinstance(error, Overdue) else None
            what = what or f"raised {type(error).__name__} ({first_line(error)})"
            longer = " --reward-timeout gives it longer." * isinstance(error, Overdue)
            raise BbtIptError(
                f"The reward {name} {what} at {self._culprit(number, rows, answers)}. {_KEPT}{longer}"
            ) from error
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:40]
            raise BbtIptError(
                f"The reward {name} returned {got} for {len(answers)} completions, from {self._place(rows[0])} on. "
                f"It must return a list with a number for each. {_KEPT}"
            )
        for row, value in zip(rows, values, strict=True):
            is_number = not isinstance(value, str) and hasattr(value, "__float__") and np.size(value) == 1
            if value is not None and not (is_number and math.isfinite(value)):
                raise BbtIptError(
                    f"The reward {name} returned {repr(value)[:40]} at {self._place(row)}. "
                    f"It must return a finite number, or None where it does not apply. {_KEPT}"
                )
        return [math.nan if value is None else float(value) for value in values]

    def _attempt(self, number: int, rows: Sequence[Row], answers: Sequence[Generated]) -> Any:
        function, keywords = self.functions[number], _keywords(rows, answers)
        parameters = inspect.signature(function).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        values = within(self.seconds, lambda: function(**keywords))
        if inspect.iscoroutine(values):
            with ThreadPoolExecutor(1) as pool:  # a notebook's thread has an event loop already
                values = pool.submit(asyncio.run, _awaited(values, self.seconds)).result()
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


async def _awaited(values: Any, seconds: float) -> Any:
    try:
        return await asyncio.wait_for(values, seconds)
    except TimeoutError as error:
        raise Overdue from error


def _named_function(reward: Any) -> tuple[str, Callable[..., Any]]:
    if callable(reward):
        return getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__), reward
    if not isinstance(reward, str):
        raise BbtIptError(f"A reward is a function or its name, not {type(reward).__name__}.")
    if ".py" in reward and not is_built_in(reward):
        return reward, load_function(reward)
    check = built_in(reward)

    def for_each(completions: list[Any], **keywords: Any) -> list[float | None]:
        columns = {name: cells for name, cells in keywords.items() if name not in _keywords([], [])}
        texts = (text if isinstance(text, str) else text[0]["content"] for text in completions)
        return [check(text, {name: cells[n] for name, cells in columns.items()}) for n, text in enumerate(texts)]

    return reward, for_each


def _keywords(rows: Sequence[Row], answers: Sequence[Generated]) -> dict[str, Any]:
    """Prompts that came as messages get their completions as messages."""
    told = [json.loads(row.columns) for row in rows]
    prompts, completions = list[Any](), list[Any]()
    for row, about, answer in zip(rows, told, answers, strict=True):
        messages = [{"role": role, "content": said} for role, said in (*row.earlier, ("user", row.text))]
        prompts.append(messages if about["as_messages"] else row.text)
        completions.append([{"role": "assistant", "content": answer.text}] if about["as_messages"] else answer.text)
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
