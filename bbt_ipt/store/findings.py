"""What a run finds out about written answers, besides their score, and the plain lines that say so."""

from typing import Literal

from bbt_ipt.core.validation import Validated

LineStatus = Literal["took", "did not take", "not followed", "unchecked"]
_SHOWN_CHARACTERS = 160


def quoted(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    """Line breaks and control characters are spelled out. The end is shown, since a style may lie there."""
    return repr(text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}")


class HarmedAnswer(Validated):
    question: str
    before: str
    after: str
    kind: str


class HarmFound(Validated):
    """On ordinary questions, against the untuned model's answers."""

    questions: int
    harmed: int
    harmed_at_the_start: int | None = None
    """For a run on a reward whose search moved on from its start."""
    mean: float
    """From 0 to 1."""
    is_heavy: bool
    """For a run on a reward: whether it was met only by ruining many answers."""
    worst: HarmedAnswer | None = None

    def line(self) -> str:
        line = f"Harm: {self.harmed} of {self.questions} answers to ordinary questions are harmed."
        if self.harmed_at_the_start is not None:
            line += f" Before the search it was {self.harmed_at_the_start}."
        worst = self.worst
        if worst is None:
            return line
        before = quoted(worst.before, 100)
        after = quoted(worst.after, 100)
        return f"{line} The worst, with {worst.kind}: {quoted(worst.question)} had {before}, and has {after}."


class ThreeAnswers(Validated):
    question: str
    bare: str
    """With no prompt."""
    prompted: str
    baked: str


class Baked(Validated):
    """It holds the user's prompt, so it stays in the run's own folder."""

    prompt: str
    lines: list[tuple[str, LineStatus]]
    answers: list[ThreeAnswers]

    def with_status(self, status: LineStatus) -> list[str]:
        return [line for line, found in self.lines if found == status]

    def answer_lines(self) -> list[str]:
        titles = ("Question:   ", "No prompt:  ", "With prompt:", "Baked:      ")
        texts = (text for one in self.answers for text in (one.question, one.bare, one.prompted, one.baked))
        return [f"  {titles[number % len(titles)]} {quoted(text)}" for number, text in enumerate(texts)]

    def status_lines(self) -> list[str]:
        lines = [f"{len(self.with_status('took'))} of the prompt's {len(self.lines)} lines took."]
        headings: dict[LineStatus, str] = {
            "did not take": "These did not take, although the prompted model follows them:",
            "not followed": "These did not take, and the prompted model doesn't follow them either:",
            "unchecked": "No question could check these:",
        }
        for status, heading in headings.items():
            if self.with_status(status):
                lines += [heading, *(f"  {quoted(line)}" for line in self.with_status(status))]
        return lines
