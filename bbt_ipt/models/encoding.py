"""Text to token ids: the template, the model's special tokens, the answers and shortening."""

import re
import threading
from collections.abc import Callable, Sequence
from datetime import date
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache, cached

from bbt_ipt.core import templates
from bbt_ipt.core.errors import BbtIptError, UnusableTask, listed
from bbt_ipt.core.records import ChatFrame, Example, Family, Inputs, Kind, Spelling

Ids = tuple[int, ...]
MOST_ANSWER_TOKENS = 128
_LEAST_TEXT_TOKENS = 8
_LIMIT_WITHOUT_POSITIONS = 4096  # T5 has no limit of its own, but attention grows with the square
_MARKER, _ANSWER_MARKER = "qzq", "zqz"
_STEADY_DATE = date(2024, 7, 26)
_SPELLED_CHARACTERS = 2000
_REMEMBERED_CHARACTERS, _CHARACTERS_PER_ENTRY = 1_000_000, 100
Result = TypeVar("Result")


class Encoded(NamedTuple):
    context: Ids
    answers: tuple[Ids, ...]
    first_mask: int
    shortened: bool


def cut_middle(ids: Ids, most: int) -> Ids:
    """Keeps both ends, because a question may come first or last."""
    return ids if len(ids) <= most else ids[: most - most // 2] + ids[len(ids) - most // 2 :]


def _position_limit(config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    # RoBERTa and its relatives count two positions that no token can take.
    return limit - 2 if isinstance(limit, int) and limit > 0 else _LIMIT_WITHOUT_POSITIONS


def outer_scale(config: Any) -> float:
    """A few encoders scale embeddings outside the embedding module, and skip that for `inputs_embeds`."""
    outside = config.model_type in ("marian", "pegasus", "blenderbot-small") and config.scale_embedding
    return config.d_model**0.5 if outside else 1


def _remembering(function: Callable[..., Result], characters: Callable[..., int]) -> Callable[..., Result]:
    """A cache that is bounded by the size of its texts, so that long ones can't grow a server."""
    sized = cached(LRUCache(_REMEMBERED_CHARACTERS, getsizeof=itemgetter(1)), lock=threading.Lock())(
        lambda *given: (function(*given), characters(*given) + _CHARACTERS_PER_ENTRY)
    )
    return lambda *given: sized(*given)[0]


def _characters(example: Example, wording: Inputs, *_: int) -> int:
    return len(example.text) + len(wording.template) + sum(map(len, (*example.answers, *(wording.chat_frame or ()))))


class TextEncoder:
    def __init__(self, tokenizer: Any, config: Any, family: Family) -> None:
        self.tokenizer = tokenizer
        self.family = family
        self.chat = family == "causal" and bool(tokenizer.chat_template)
        self.limit = _position_limit(config)
        special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        special |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
        self._special_ids = set(special) - {tokenizer.unk_token_id}
        names = sorted((name for name in special.values() if len(name) > 1), key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self.ends = lru_cache(maxsize=8)(self._ends)
        self.default_chat_frame = self._chat_frame() if self.chat else None
        self.head, self.tail = self._frame()
        self.chat_frame = self._steady_chat_frame() if self.chat else None
        self.answer_lead = "" if self.chat or family == "seq2seq" else " "
        self.answer_end = self._answer_end()
        self.blank_answer = self.answer_end or self._ids(".")
        self.decoder_lead = self._decoder_lead(config) if family == "seq2seq" else ()
        self.outer_scale = outer_scale(config)
        self.plain = _remembering(self._plain, lambda text: len(text))
        self._answers = _remembering(self._encode_answers, lambda answers, _: sum(map(len, answers)))
        self._example = _remembering(self._encode_example, _characters)

    def encode(self, inputs: Inputs, prompt_length: int, new_tokens: int = 0) -> list[Encoded]:
        if inputs.kind == "generation" and self.family == "masked":
            raise UnusableTask("A masked model cannot generate text. Use a sequence-to-sequence or causal model.")
        wording = inputs.take(())
        return [self._example(example, wording, prompt_length, new_tokens) for example in inputs.examples]

    def spell(self, texts: Sequence[str]) -> Spelling:
        spelled = [self._plain(text[:_SPELLED_CHARACTERS]) for text in texts]
        unknown = self.tokenizer.unk_token_id

        def is_readable(text: str, ids: Ids) -> bool:
            known = self.tokenizer.decode([i for i in ids if i != unknown]) if unknown in ids else text
            return 2 * len("".join(known.split())) >= len("".join(text[:_SPELLED_CHARACTERS].split()))

        return Spelling(list(map(len, spelled)), list(map(is_readable, texts, spelled)))

    def _ids(self, text: str) -> Ids:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _plain(self, text: str) -> Ids:
        """Ids in which no special token occurs, whatever the text spells."""
        cuts = [0, *(match.start() + 1 for match in self._special_text.finditer(text)), len(text)]
        pieces = (text[start:stop] for start, stop in pairwise(cuts))
        # A tokenizer's normalizer can still make one, from full-width brackets for instance.
        return tuple(i for piece in pieces for i in self._ids(piece) if i not in self._special_ids)

    def _chat(self, *turns: str, **options: object) -> str:
        messages = [{"role": role, "content": turn} for role, turn in zip(("user", "assistant"), turns, strict=False)]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=len(turns) == 1, **options
        )

    def _chat_frame(self, **options: object) -> ChatFrame:
        before, _, after = self._chat(_MARKER, **options).partition(_MARKER)
        return before, after

    def _steady_chat_frame(self) -> ChatFrame:
        """A label can't be scored where a thought is expected, and today's date would change a run overnight."""
        today = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
        template = today.sub(lambda call: repr(_STEADY_DATE.strftime(call[2])), self.tokenizer.get_chat_template())
        return self._chat_frame(chat_template=template, enable_thinking=False, thinking=False)

    def _ends(self, frame: ChatFrame | None) -> tuple[Ids, Ids]:
        return (self._ids(frame[0]), self._ids(frame[1])) if frame and self.chat else (self.head, self.tail)

    def _frame(self) -> tuple[Ids, Ids]:
        """The ids that the model expects before and after a text."""
        if self.chat:
            return self.ends(self.default_chat_frame)
        whole, inner = tuple(self.tokenizer(_MARKER)["input_ids"]), self._ids(_MARKER)
        start = next(i for i in range(len(whole)) if whole[i : i + len(inner)] == inner)
        return whole[:start], () if self.family == "causal" else whole[start + len(inner) :]

    def _decoder_lead(self, config: Any) -> Ids:
        """The decoder's start token, then what every target begins with (BART's <s>)."""
        starts = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id"))
        return (
            next((token for token in starts if token is not None), self.tokenizer.pad_token_id),
            *self.head,
        )

    def _answer_end(self) -> Ids:
        if self.family == "masked":
            return ()
        if self.family == "causal" and not self.chat and (newline := self._ids("\n")):
            return newline[-1:]
        after_answer = self._chat(_MARKER, _ANSWER_MARKER).partition(_ANSWER_MARKER)[2] if self.chat else ""
        ends_turn = [i for i in self._ids(after_answer) if i in self.tokenizer.added_tokens_decoder]
        end = ends_turn[0] if ends_turn else self.tokenizer.eos_token_id
        return self.tail[:1] if end is None else (end,)

    def _encode_answers(self, answers: tuple[str, ...], kind: Kind) -> tuple[Ids, ...]:
        spelled = [
            self._plain(self.answer_lead + answer)[:MOST_ANSWER_TOKENS] or self.blank_answer for answer in answers
        ]
        if kind == "classification" and len(set(spelled)) < len(spelled):
            same = [answer for answer, ids in zip(answers, spelled, strict=True) if spelled.count(ids) > 1]
            raise UnusableTask(
                f"This model's tokenizer cannot tell the labels {listed(same)} apart. "
                "Give each its own word with --label-words, as in --label-words 'a=good,b=bad'."
            )
        # Without an end token "hate" would always outscore "hate speech".
        if kind == "generation" or _one_begins_another(spelled):
            return tuple(ids + self.answer_end for ids in spelled)
        return tuple(spelled)

    def pieces(self, template: str) -> list[tuple[str, str]]:
        """(literal, field) pairs. A space before a field goes with the field, as tokenizers expect."""
        if self.family == "masked":
            template = template.replace(self.tokenizer.mask_token, templates.MASK)
            template += "" if templates.MASK in template else f" {templates.MASK}"
        elif templates.MASK in template:
            raise BbtIptError(f"Only masked models fill in {templates.MASK}. Take it out of the template.")
        pairs, literal = [], ""
        for piece in templates.parse(template):
            if piece in (templates.TEXT, templates.OPTIONS, templates.MASK):
                pairs.append((literal, piece))
                literal = ""
            else:
                literal = piece
        return [*pairs, (literal, "")]

    def _encode_example(
        self,
        example: Example,
        wording: Inputs,
        prompt_length: int,
        new_tokens: int,
    ) -> Encoded:
        kind, max_tokens, (head, tail) = wording.kind, wording.max_tokens, self.ends(wording.chat_frame)
        answers = self._answers(example.answers, kind)
        longest = max(map(len, answers), default=0)
        pieces = self.pieces(wording.template)
        literals = [self.plain(text.removesuffix(" ")) for text, _ in pieces]
        before = {field: text for text, field in pieces}
        space = {field: " " * text.endswith(" ") for field, text in before.items()}
        text_ids = self._plain(space[templates.TEXT] + example.text)
        option_ids: Ids = ()
        if templates.OPTIONS in before and kind != "generation":
            options = templates.list_options(example.answers, before[templates.OPTIONS])
            option_ids = self.plain(space[templates.OPTIONS] + options)

        taken = prompt_length + len(head) + len(tail) + sum(map(len, literals))
        room = self.limit - taken - (0 if self.family == "seq2seq" else max(longest, new_tokens))
        if room < 2 * _LEAST_TEXT_TOKENS:
            raise UnusableTask(
                f"The prompt, template and answer leave no room for text in this model's {self.limit} "
                "positions. Use a shorter prompt or template."
            )
        kept_options = cut_middle(option_ids, max(room // 2, room - min(len(text_ids), max_tokens)))
        kept_text = cut_middle(text_ids, min(max_tokens, room - len(kept_options)))
        masks = (self.tokenizer.mask_token_id,) * longest
        fields = {templates.TEXT: kept_text, templates.OPTIONS: kept_options, templates.MASK: masks, "": ()}

        context, first_mask = head, 0
        for literal, (_, field) in zip(literals, pieces, strict=True):
            context += literal
            first_mask = len(context) if field == templates.MASK else first_mask
            context += fields[field]
        shortened = len(kept_text) < len(text_ids) or len(kept_options) < len(option_ids)
        return Encoded(context + tail or self.answer_end, answers, first_mask, shortened)


def _one_begins_another(answers: Sequence[Ids]) -> bool:
    ordered = sorted(set(answers))
    return any(b[: len(a)] == a for a, b in pairwise(ordered))
