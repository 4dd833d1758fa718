"""Two ways from text to ids: one for the model's own wording, and one for users' text, which stays text."""

import re
from itertools import pairwise
from typing import Any

Ids = tuple[int, ...]


def cut_middle(ids: Ids, most: int) -> Ids:
    """Keeps both ends, because a question may come first or last."""
    return ids if len(ids) <= most else ids[: most - most // 2] + ids[len(ids) - most // 2 :]


class Tokenizing:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
        self._special_ids = set(special) - {tokenizer.unk_token_id}
        names = sorted((name for name in special.values() if len(name) > 1), key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def trusted(self, text: str) -> Ids:
        """What spells a special token becomes that token."""
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def plain(self, text: str) -> Ids:
        """Ids in which no special token occurs, whatever the text spells."""
        cuts = [0, *(match.start() + 1 for match in self._special_text.finditer(text)), len(text)]
        pieces = (text[start:stop] for start, stop in pairwise(cuts))
        # A tokenizer's normalizer can still make one, from full-width brackets for instance.
        return tuple(i for piece in pieces for i in self.trusted(piece) if i not in self._special_ids)

    def spells_a_special_token(self, text: str) -> bool:
        if self._special_text.search(text):
            return True
        return not text.isascii() and not self._special_ids.isdisjoint(self.trusted(text))
