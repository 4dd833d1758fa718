"""The warning for texts that a tokenizer turns into unknown tokens."""

from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Spelling


def warn_if_unreadable(spelling: Spelling, model: str) -> bool:
    lost = spelling.readable.count(False)
    if lost:
        log.warning(
            "The tokenizer of %s can't read %.0f%% of the texts (%d of %d checked): it sees unknown tokens, and "
            "answers them all alike. Use a multilingual --model, or at least such a --sentence-model.",
            *(model, 100 * lost / len(spelling.readable), lost, len(spelling.readable)),
        )
    return bool(lost)
