"""Seeded draws of train, dev and held-out test rows."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, islice, zip_longest
from typing import Literal, NamedTuple

from bbt_ipt.core.errors import listed
from bbt_ipt.core.files import digest
from bbt_ipt.core.progress import log
from bbt_ipt.tasks.task import Row, Task, keys

_LEAST_DEV_ROWS = 8
_DEV_SHOTS = 16
_ROWS_PER_DEV_ROW = 5
_HELD_OUT_SHARE = 0.2


class Shots(NamedTuple):
    train: tuple[Row, ...]
    dev: tuple[Row, ...]
    drawn_as: str | None = None
    """The digest of the draw, if the rows have been dealt anew since."""

    def with_dev_of(self, most: int) -> "Shots":
        """For a method that chooses among few points, and can learn from the other dev rows."""
        return Shots(self.train + self.dev[most:], self.dev[:most], self.digest)

    def with_every_answer(self, test: Sequence[Row]) -> "Shots":
        """A conversation becomes a row for each of its answers. None may be what a test row asks."""
        if not any(row.also_learned for row in self.train + self.dev):
            return self
        tested = {row.prompt for row in test}
        train, dev = (
            dict.fromkeys(one for row in rows for one in row.exchanges() if one.prompt not in tested)
            for rows in (self.train, self.dev)
        )
        return Shots(tuple(train), tuple(row for row in dev if row not in train), self.digest)

    @property
    def digest(self) -> str:
        return self.drawn_as or digest([keys(self.train), keys(self.dev or self.train)])

    def to_choose_on(self, by_label: bool) -> tuple[Row, ...]:
        """Dev, and the training rows of any label that it lacks. Else never naming that label would win."""
        if not by_label:
            return self.dev or self.train
        in_dev = {row.outputs[0] for row in self.dev}
        return self.dev + tuple(row for row in self.train if row.outputs[0] not in in_dev)


def row_id(row: Row) -> str:
    """Names a row without revealing it."""
    return digest(_asked(row))[:8]


def is_among(row: Row, ids: Collection[str]) -> bool:
    """Runs in the formats 1 to 3 name a conversation by its last text alone."""
    return row_id(row) in ids or row_id(Row(row.text)) in ids


def _asked(row: Row) -> str | tuple[str, ...]:
    """Rows that differ only in their system prompts ask the same."""
    turns = tuple(said for role, said in row.earlier if role != "system")
    return (*turns, row.text) if turns else row.text


def _shuffled(rows: Sequence[Row], *seed: object) -> list[Row]:
    """By hash, so that the order depends on no library's generator and not on the file's order."""
    return sorted(rows, key=lambda row: digest([*seed, row.key]))


def _groups(rows: Sequence[Row], by_label: bool) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.outputs[0] if by_label else ""].append(row)
    return dict(sorted(groups.items()))


def _all_rows(task: Task, seed: int) -> Shots:
    """Dev takes a fifth of each label's rows, but no more than it usually has."""
    train: list[Row] = []
    dev = list(dict.fromkeys(task.dev))
    for group in _groups(task.pool, bool(task.labels)).values():
        rows = _shuffled(list(dict.fromkeys(group)), seed)
        cut = 0 if task.dev else min(len(rows) // _ROWS_PER_DEV_ROW, _DEV_SHOTS * (1 if task.labels else 8))
        dev += rows[:cut]
        train += rows[cut:]
    if not task.dev and len(dev) < _LEAST_DEV_ROWS:
        train = train + dev
        dev = []
    return Shots(tuple(_shuffled(train, "order", seed)), tuple(_shuffled(dev, "order", seed)))


def sample_of(rows: tuple[Row, ...], most: int | None) -> tuple[Row, ...]:
    """The same for every seed."""
    return rows if most is None or len(rows) <= most else tuple(_shuffled(rows, "sample")[:most])


def balanced_sample(rows: Sequence[Row], most: int, by_label: bool) -> tuple[Row, ...]:
    """Labels take turns. Rows keep their order."""
    groups = list(_groups(rows, by_label).values())
    kept = set(islice(filter(None, chain.from_iterable(zip_longest(*groups))), most))
    return tuple(row for row in rows if row in kept)


def draw_shots(task: Task, shots: int | Literal["all"], seed: int, for_msf: bool = False) -> Shots:
    """`shots` rows a label (twice that in all without labels), and as many other rows for dev.

    Each label's rows fall into two fixed halves. MSF empties one before it touches the other and
    everything else does the reverse, so a seen task is tuned on unseen data wherever its pool
    allows, whatever the subspace and the seed. For MSF, `shots` is only an upper limit, and dev is
    small but comes first.
    """
    if shots == "all":
        return _all_rows(task, seed)
    by_label = task.kind == "classification"
    wanted = shots if by_label else 2 * shots
    most_dev = _DEV_SHOTS * wanted // shots if for_msf else wanted
    for_dev = 0 if task.dev else min(wanted, most_dev)
    train: list[Row] = []
    dev: list[Row] = []
    short = []
    for label, group in _groups(task.pool, by_label).items():
        rows = _shuffled(list(dict.fromkeys(group)), "halves")
        halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        ranked = [row for half in (halves if for_msf else halves[::-1]) for row in _shuffled(half, seed)]
        drawn = _shuffled(ranked[: wanted + for_dev], "split", seed)
        cut = min(wanted, len(drawn) - min(for_dev, len(drawn) // _ROWS_PER_DEV_ROW)) if for_msf else wanted
        train += drawn[:cut]
        dev += drawn[cut:]
        if len(drawn) < wanted and not for_msf:
            short.append(f"{label} ({len(drawn)})" if by_label else str(len(drawn)))
    if short:
        what = f"rows for {listed(short)}" if by_label else f"rows ({short[0]})"
        log.info("%s has fewer than %d %s; all of them are used.", task.name, wanted, what)
    if task.dev:
        dev = [row for rows in _groups(task.dev, by_label).values() for row in _shuffled(rows, seed)[:wanted]]
    elif len(dev) < min(_LEAST_DEV_ROWS, len(train)):
        dev = []
    return Shots(tuple(_shuffled(train, "order", seed)), tuple(_shuffled(dev, "order", seed)))


def hold_out(rows: Sequence[Row], by_label: bool, most: int) -> tuple[tuple[Row, ...], tuple[Row, ...]]:
    """(pool, test): a fifth of each label's texts, the same for every seed. Repeats stay together."""
    held: set[object] = set()
    share = min(_HELD_OUT_SHARE, most / len(rows))
    for group in _groups(rows, by_label).values():
        texts = list(dict.fromkeys(map(_asked, _shuffled(group, "test"))))
        held.update(texts[: min(len(texts) - 1, max(1, int(len(texts) * share)))])
    return tuple(r for r in rows if _asked(r) not in held), tuple(r for r in rows if _asked(r) in held)
