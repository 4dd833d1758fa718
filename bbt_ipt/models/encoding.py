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
from jinja2 import TemplateError

from bbt_ipt.core import templates
from bbt_ipt.core.errors import BbtIptError, UnusableTask, first_line, listed
from bbt_ipt.core.limits import MOST_ANSWER_TOKENS
from bbt_ipt.core.records import ChatFrame, Example, Family, Framing, Inputs, Kind, Spelling, Turn

Ids = tuple[int, ...]
MOST_LABEL_TOKENS = 128
_LEAST_TEXT_TOKENS = 8
_LIMIT_WITHOUT_POSITIONS = 4096  # T5 has no limit of its own, but attention grows with the square
_MARKER, _ANSWER_MARKER = "qzq", "zqz"
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}
_STEADY_DATE = date(2024, 7, 26)
_SPELLED_CHARACTERS = 8000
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
    others = (*example.answers, *(wording.chat_frame or ()), *(said for _, said in example.earlier))
    return len(example.text) + len(wording.template) + sum(map(len, others))


class TextEncoder:
    def __init__(self, tokenizer: Any, config: Any, family: Family, other_ends: Sequence[int] = ()) -> None:
        self.other_ends = other_ends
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
        self.chat_frame = self._chat_frame(**self._steady_options()) if self.chat else None
        self.answer_lead = "" if self.chat or family == "seq2seq" else " "
        self.answer_end = self._answer_end()
        self._between_turns = lru_cache(maxsize=64)(self._around_turns)
        self.blank_answer = self.answer_end or self._ids(".")
        self.decoder_lead = self._decoder_lead(config) if family == "seq2seq" else ()
        self.outer_scale = outer_scale(config)
        self.plain = _remembering(self._plain, lambda text: len(text))
        self._answers = _remembering(self._encode_answers, lambda answers, *_: sum(map(len, answers)))
        self._example = _remembering(self._encode_example, _characters)

    def encode(self, inputs: Inputs, prompt_length: int, new_tokens: int = 0) -> list[Encoded]:
        if inputs.kind == "generation" and self.family == "masked":
            raise UnusableTask("A masked model cannot generate text. Use a sequence-to-sequence or causal model.")
        wording = inputs.take(())
        return [
            self._example(example, wording, prompt_length, self.most_new_tokens(new_tokens))
            for example in inputs.examples
        ]

    def around(self, framing: Framing) -> tuple[Ids, Ids]:
        """The ids before and after the template, for a text that has no earlier turns."""
        if not framing.system:
            return self.ends(framing.chat_frame)
        return self._conversation((("system", framing.system),), framing.max_tokens, self.limit)[:2]

    def gap(self, frame: ChatFrame | None, has_earlier_turns: bool) -> str:
        """The space that the chat template puts before a text, where it is not part of the frame.

        It then goes with the text's first word, as it does when a server tokenizes the whole conversation.
        """
        is_apart = has_earlier_turns or (frame is not None and not frame[0].endswith(" "))
        return " " * bool(is_apart and self.chat_frame and self.chat_frame[0].endswith(" "))

    def spell(self, texts: Sequence[str]) -> Spelling:
        spelled = [self._plain(text[:_SPELLED_CHARACTERS]) for text in texts]
        unknown = self.tokenizer.unk_token_id

        def is_readable(text: str, ids: Ids) -> bool:
            known = self.tokenizer.decode([i for i in ids if i != unknown]) if unknown in ids else text
            return 2 * len("".join(known.split())) >= len("".join(text[:_SPELLED_CHARACTERS].split()))

        def is_writable(text: str, ids: Ids) -> bool:
            return unknown not in ids and ("\n" not in text[:_SPELLED_CHARACTERS] or "\n" in self.tokenizer.decode(ids))

        readable, writable = (list(map(ask, texts, spelled)) for ask in (is_readable, is_writable))
        return Spelling(list(map(len, spelled)), readable, writable, self.most_new_tokens(MOST_ANSWER_TOKENS))

    def most_new_tokens(self, wanted: int) -> int:
        """A causal model's answer shares its positions with the text."""
        return min(wanted, self.limit - len(self.decoder_lead) if self.family == "seq2seq" else self.limit // 2)

    def end_of_answer(self, multiline: bool) -> Ids:
        ends_at_a_line = self.family == "causal" and not self.chat
        return (self.tokenizer.eos_token_id,) if multiline and ends_at_a_line else self.answer_end

    def stops(self, multiline: bool) -> list[int]:
        return sorted({*self.end_of_answer(multiline), self.tokenizer.eos_token_id, *self.other_ends} - {None})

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

    def _steady_options(self) -> dict[str, Any]:
        """A label can't be scored where a thought is expected, and today's date would change a run overnight."""
        today = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
        template = today.sub(lambda call: repr(_STEADY_DATE.strftime(call[2])), self.tokenizer.get_chat_template())
        return {"chat_template": template, "enable_thinking": False, "thinking": False}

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

    def _encode_answers(self, answers: tuple[str, ...], kind: Kind, multiline: bool) -> tuple[Ids, ...]:
        if kind == "generation":  # an answer that is cut gets no end token, or the model would learn to stop there
            whole = (self._plain(self.answer_lead + answer) + self.end_of_answer(multiline) for answer in answers)
            return tuple(ids[: self.most_new_tokens(MOST_ANSWER_TOKENS)] for ids in whole)
        spelled = [
            self._plain(self.answer_lead + answer)[:MOST_LABEL_TOKENS] or self.blank_answer for answer in answers
        ]
        if kind == "classification" and len(set(spelled)) < len(spelled):
            same = [answer for answer, ids in zip(answers, spelled, strict=True) if spelled.count(ids) > 1]
            raise UnusableTask(
                f"This model's tokenizer cannot tell the labels {listed(same)} apart. "
                "Give each its own word with --label-words, as in --label-words 'a=good,b=bad'."
            )
        # Without an end token "hate" would always outscore "hate speech".
        if _one_begins_another(spelled):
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
        answers = self._answers(example.answers, kind, wording.multiline)
        longest = max(map(len, answers), default=0)
        pieces = self.pieces(self.gap(wording.chat_frame, bool(example.earlier)) + wording.template)
        literals = [self.plain(text.removesuffix(" ")) for text, _ in pieces]
        before = {field: text for text, field in pieces}
        space = {field: " " * text.endswith(" ") for field, text in before.items()}
        text_ids = self._plain(space[templates.TEXT] + example.text)
        option_ids: Ids = ()
        lists = kind == "classification" or (kind == "choice" and len(answers) <= templates.MOST_LISTED_OPTIONS)
        if templates.OPTIONS in before and lists:
            options = templates.list_options(example.answers, before[templates.OPTIONS])
            option_ids = self.plain(space[templates.OPTIONS] + options)

        free = self.limit - prompt_length - sum(map(len, literals))
        free -= 0 if self.family == "seq2seq" else max(longest, new_tokens)
        lost_turns = False
        if example.earlier:
            most = free - max(2 * _LEAST_TEXT_TOKENS, min(len(text_ids), max_tokens, free // 2))
            head, tail, lost_turns = self._conversation(example.earlier, max_tokens, most)
        room = free - len(head) - len(tail)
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
        shortened = lost_turns or len(kept_text) < len(text_ids) or len(kept_options) < len(option_ids)
        return Encoded(context + tail or self.answer_end, answers, first_mask, shortened)

    def _conversation(self, turns: tuple[Turn, ...], max_tokens: int, most: int) -> tuple[Ids, Ids, bool]:
        """The ids before and after the last text, and whether anything was lost. The oldest turns go first."""
        whole = [(role, self.plain(self.gap(None, True) + said)) for role, said in turns]
        kept = [(role, cut_middle(ids, max(1, most // 2) if role == "system" else max_tokens)) for role, ids in whole]
        first = int(turns[0][0] == "system")
        while True:
            *before, last, tail = self._between_turns(tuple(role for role, _ in kept))
            head = (*(i for lead, (_, ids) in zip(before, kept, strict=True) for i in lead + ids), *last)
            if len(head) + len(tail) <= most or len(kept) == first:
                return head, tail, kept != whole
            del kept[first : first + 2]

    def _around_turns(self, roles: tuple[str, ...]) -> list[Ids]:
        """The template's own ids before each turn, and after the last. Only they can hold special tokens."""
        if not self.chat:
            leads = ["\n" * bool(number) + _SPEAKERS[role] for number, role in enumerate(roles)]
            last = "\nUser: " if {"user", "assistant"} & set(roles) else "\n" * bool(roles)
            first, *rest = map(self._ids, (*leads, last))
            return [self.head + first, *rest, self.tail]
        messages = [{"role": role, "content": _MARKER} for role in (*roles, "user")]
        try:
            parts = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._steady_options()
            ).split(_MARKER)
        except TemplateError as error:
            raise UnusableTask(
                f"This model's chat template refuses the conversation ({first_line(error)}). "
                "Change the turns; a system prompt can go into --instruction."
            ) from error
        if len(parts) != len(messages) + 1:
            raise UnusableTask("This model's chat template drops turns. Put a system prompt into --instruction.")
        return [*(self._ids(part.removesuffix(self.gap(None, True))) for part in parts[:-1]), self._ids(parts[-1])]


def _one_begins_another(answers: Sequence[Ids]) -> bool:
    ordered = sorted(set(answers))
    return any(b[: len(a)] == a for a, b in pairwise(ordered))
