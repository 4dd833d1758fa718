"""What a search may spend. It reads the run's meter, which whatever runs the model charges."""

from collections.abc import Callable

from bbt_ipt.core.meter import Meter


class OutOfBudget(Exception):
    """Ends a stage of a search that can't pay for its next step."""


class Budget:
    """In evaluations; or in generated answers, where those are what takes the time."""

    def __init__(
        self, total: int, meter: Meter, *, in_answers: bool, judged_rows: int, is_over: Callable[[], bool] = bool
    ) -> None:
        """Once `is_over` says so, only enough is left to judge one last point."""
        self.total = total
        self._is_over = is_over
        self.was_cut_short = False
        self._last = total
        self._meter = meter
        self._in_answers = in_answers
        self._judged_rows = judged_rows

    @property
    def spent(self) -> int:
        return self._meter.cost.answers if self._in_answers else self._meter.cost.evaluations

    @property
    def left(self) -> int:
        return (self._last if self.is_cut_short else self.total) - self.spent

    @property
    def is_cut_short(self) -> bool:
        if not self.was_cut_short and self.spent and self._is_over():
            self._last = min(self.total, self.spent + self.price(self._judged_rows))
            self.was_cut_short = self._last < self.total
        return self.was_cut_short

    def price(self, rows: int) -> int:
        """Of one candidate on that many rows."""
        return rows if self._in_answers else 1

    @property
    def can_judge(self) -> bool:
        """Whether one more point can be evaluated on all the rows that points are judged on."""
        return self.left >= self.price(self._judged_rows)

    def candidates_for(self, rows: int) -> int:
        """How many can be afforded. One evaluation stays in reserve for the optimizer's last word."""
        return (self.left - self.price(self._judged_rows)) // self.price(rows)

    def require(self, *, evaluations: int = 0, answers: int = 0, reserve: int = 0) -> None:
        """Raises OutOfBudget unless that much can be spent, and `reserve` is still left afterwards."""
        price = answers if self._in_answers else evaluations
        if self.left - price < max(reserve, self.price(self._judged_rows)):
            raise OutOfBudget

    def pay_for_answers(self, count: int) -> None:
        """For those that are generated outside an evaluation."""
        self.require(answers=count)
        self._meter.charge(answers=count)
