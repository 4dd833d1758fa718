"""Text to token ids: the template, the model's special tokens, the answers and shortening."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache, cached

from bbt_ipt.core import templates
from bbt_ipt.core.errors import BbtIptError, UnusableTask, listed
from bbt_ipt.core.limits import MOST_ANSWER_TOKENS
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import ChatFrame, Example, Family, Framing, Generated, Inputs, Kind, Spelling, Turn
from bbt_ipt.core.thoughts import CLOSING, OPENING
from bbt_ipt.models.chat_template import ChatTemplate, default_frame
from bbt_ipt.models.tokenizing import Ids, Tokenizing, cut_middle

MOST_LABEL_TOKENS = 128
_LEAST_TEXT_TOKENS = 8
_LIMIT_WITHOUT_POSITIONS = 4096  # T5 has no limit of its own, but attention grows with the square
_MARKER = "qzq"
_LEAST_ANSWER_TOKENS = 16
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}
_SPELLED_CHARACTERS = 8000
_REMEMBERED_CHARACTERS = 1_000_000
_CHARACTERS_PER_ENTRY = 100
Result = TypeVar("Result")


class Encoded(NamedTuple):
    context: Ids
    answers: tuple[Ids, ...]
    first_mask: int
    shortened: bool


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
    others = (
        *example.answers,
        example.thought,
        example.begun,
        example.teacher_prompt,
        *(wording.chat_frame or ()),
        *(said for _, said in example.earlier),
    )
    return len(example.text) + len(wording.template) + sum(map(len, others))


class TextEncoder:
    def __init__(self, tokenizer: Any, config: Any, family: Family, other_ends: Sequence[int] = ()) -> None:
        self.other_ends = other_ends
        self.tokenizer = tokenizer
        self.family = family
        self.chat = family == "causal" and bool(tokenizer.chat_template)
        self.limit = _position_limit(config)
        tokenizing = Tokenizing(tokenizer)
        self._ids = tokenizing.trusted
        self._plain = tokenizing.plain
        self.ends = lru_cache(maxsize=8)(self._ends)
        # A label can't be scored where a thought is expected, so the first is the usual one.
        self._chats = [ChatTemplate(tokenizing, thinks) for thinks in (False, True)] if self.chat else []
        self.default_chat_frame = default_frame(tokenizer) if self.chat else None
        self.head, self.tail = self._frame()
        self.chat_frame = self._chats[0].frame if self.chat else None
        can_think = self.chat and self._chats[1].frame != self.chat_frame
        self.thinking_frame = self._chats[1].frame if can_think else None
        self.answer_lead = "" if self.chat or family == "seq2seq" else " "
        self.answer_end = self._answer_end()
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
        new_tokens = self.most_new_tokens(new_tokens)
        rows = [self._example(example, wording, prompt_length, new_tokens) for example in inputs.examples]
        if inputs.kind == "generation" and any(row.shortened for row in rows):
            log.warning(
                "A prompt is longer than --max-tokens or the model's %s positions allow, so the model reads it "
                "without its middle or its oldest turns.",
                f"{self.limit:,}",
            )
        return rows

    def chat_template_of(self, frame: ChatFrame | None) -> ChatTemplate | None:
        """None if the run has a frame that the template does not give. The run's own wording then holds."""
        frame = frame or self.default_chat_frame
        return next((chat for chat in self._chats if frame and chat.has_frame(frame)), None)

    def generated(self, tokens: Sequence[int], inputs: Inputs, shortened: bool = False) -> Generated:
        """The answer that these tokens spell, without a thought or a header before it."""
        written = self.tokenizer.decode(tokens, skip_special_tokens=True)
        text = written
        chat = self.chat_template_of(inputs.chat_frame)
        if chat and chat.knows_thoughts and CLOSING in written:
            text = written.partition(CLOSING)[2]
        elif chat and chat.answer_header.strip():
            _, header, after = self.tokenizer.decode(tokens).rpartition(chat.answer_header.strip())
            text = self.tokenizer.decode(self._ids(after), skip_special_tokens=True) if header else written
        is_cut = not set(tokens[-1:]) & set(self.stops(inputs.multiline))
        return Generated(text.strip(), is_cut, tokens, "" if text.strip() == written else written, shortened)

    def is_before_the_answer(self, tokens: Sequence[int], inputs: Inputs) -> bool:
        """Whether these are still a thought or a header, which `generated` will leave out once it has ended."""
        written = self.tokenizer.decode(tokens)
        chat = self.chat_template_of(inputs.chat_frame)
        if chat is None:
            return False
        if chat.knows_thoughts:
            return CLOSING not in written and (
                chat.opens_a_thought or OPENING.startswith(written.lstrip()[: len(OPENING)])
            )
        return chat.answer_header.strip() not in written

    def default_system_tokens(self) -> int:
        question: Turn = ("user", "a")
        with suppress(UnusableTask):
            for chat in self._chats[:1]:
                return len(chat.prompt([question])) - (len(chat.prompt([("system", "a"), question])) - 1)
        return 0

    def room_for_an_answer(self, row: Encoded, prompt_length: int) -> int:
        return self.limit if self.family == "seq2seq" else self.limit - prompt_length - len(row.context)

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
        return " " if is_apart and self.chat_frame and self.chat_frame[0].endswith(" ") else ""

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

    def _taught_end(self, multiline: bool) -> Ids:
        """After the line break at which we stop comes the end of the text, which is all that other loaders heed."""
        end = self.end_of_answer(multiline)
        is_a_line_break = self.family == "causal" and not self.chat and self.tokenizer.eos_token_id not in (None, *end)
        return (*end, self.tokenizer.eos_token_id) if is_a_line_break else end

    def stops(self, multiline: bool) -> list[int]:
        return sorted({*self.end_of_answer(multiline), self.tokenizer.eos_token_id, *self.other_ends} - {None})

    def _ends(self, frame: ChatFrame | None) -> tuple[Ids, Ids]:
        return (self._ids(frame[0]), self._ids(frame[1])) if frame and self.chat else (self.head, self.tail)

    def _frame(self) -> tuple[Ids, Ids]:
        """The ids that the model expects before and after a text."""
        if self.chat:
            return self.ends(self.default_chat_frame)
        whole = tuple(self.tokenizer(_MARKER)["input_ids"])
        inner = self._ids(_MARKER)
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
        after_answer = self._chats[0].after_an_answer if self.chat else ""
        ends_turn = [i for i in self._ids(after_answer) if i in self.tokenizer.added_tokens_decoder]
        end = ends_turn[0] if ends_turn else self.tokenizer.eos_token_id
        return self.tail[:1] if end is None else (end,)

    def _encode_answers(self, answers: tuple[str, ...], kind: Kind, multiline: bool) -> tuple[Ids, ...]:
        if kind == "generation":  # an answer that is cut gets no end token, or the model would learn to stop there
            whole = (self._plain(self.answer_lead + answer) + self._taught_end(multiline) for answer in answers)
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
        pairs = []
        literal = ""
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
        chat = self.chat_template_of(wording.chat_frame)
        # A saved frame that ends in a space was tuned with that space as a token of its own.
        keeps_its_space = bool(wording.chat_frame and wording.chat_frame[0].endswith(" "))
        if chat and wording.kind == "generation" and not keeps_its_space:
            return self._encode_chat(chat, example, wording, prompt_length, new_tokens)
        kind = wording.kind
        max_tokens = wording.max_tokens
        head, tail = self.ends(wording.chat_frame)
        answers = self._answers(example.answers, kind, wording.multiline)
        if example.is_unfinished:
            answers = tuple(answer[: -len(self._taught_end(wording.multiline))] or answer for answer in answers)
        longest = max(map(len, answers), default=0)
        pieces = self.pieces(self.gap(wording.chat_frame, bool(example.earlier)) + wording.template)
        literals = [self.plain(text.removesuffix(" ")) for text, _ in pieces]
        before = {field: text for text, field in pieces}
        space = {field: " " if text.endswith(" ") else "" for field, text in before.items()}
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
            raise self._no_room()
        kept_options = cut_middle(option_ids, max(room // 2, room - min(len(text_ids), max_tokens)))
        kept_text = cut_middle(text_ids, min(max_tokens, room - len(kept_options)))
        masks = (self.tokenizer.mask_token_id,) * longest
        fields = {templates.TEXT: kept_text, templates.OPTIONS: kept_options, templates.MASK: masks, "": ()}

        context = head
        first_mask = 0
        for literal, (_, field) in zip(literals, pieces, strict=True):
            context += literal
            first_mask = len(context) if field == templates.MASK else first_mask
            context += fields[field]
        shortened = lost_turns or len(kept_text) < len(text_ids) or len(kept_options) < len(option_ids)
        begun = self._plain(self.answer_lead + example.begun.rstrip()) if example.begun else ()
        return Encoded(context + tail + begun or self.answer_end, answers, first_mask, shortened)

    def _encode_chat(
        self, chat: ChatTemplate, example: Example, wording: Inputs, prompt_length: int, new_tokens: int
    ) -> Encoded:
        """The whole conversation is tokenized at once, as a server does."""
        answers: tuple[Ids, ...] = ()
        if example.answers:
            answer = chat.answer(example, self.answer_end, self.stops(wording.multiline))
            answer = (answer[:-1] or answer) if example.is_unfinished else answer
            answers = (answer[: self.most_new_tokens(MOST_ANSWER_TOKENS)],)
        pieces = self.pieces(wording.template)

        def context(earlier: Sequence[Turn], text: str) -> Ids:
            said = "".join(literal + (text if field == templates.TEXT else "") for literal, field in pieces)
            return chat.prompt([*earlier, ("user", said)], example.begun)

        text = self._shortened(example.text, wording.max_tokens)
        free = self.limit - prompt_length - max(map(len, answers), default=0)
        whole = context(example.earlier, text)
        if len(whole) + min(new_tokens, _LEAST_ANSWER_TOKENS) <= free and self._are_short(example.earlier, wording):
            return Encoded(whole, answers, 0, text != example.text)
        room = free - new_tokens  # what must be shortened leaves room for a whole answer
        earlier = self._turns_that_fit(example.earlier, wording.max_tokens, room, lambda turns: context(turns, text))
        ids = context(earlier, text)
        most = len(self.plain(text))
        while len(ids) > room:
            most -= len(ids) - room
            if most < 2 * _LEAST_TEXT_TOKENS:
                raise self._no_room()
            text = self._shortened(example.text, most)
            ids = context(earlier, text)
        return Encoded(ids, answers, 0, (earlier, text) != (example.earlier, example.text))

    def _are_short(self, turns: Sequence[Turn], wording: Inputs) -> bool:
        return all(role == "system" or self._shortened(said, wording.max_tokens) == said for role, said in turns)

    def _shortened(self, text: str, most: int) -> str:
        if len(text.encode()) < most or len(self.plain(text)) <= most:
            return text
        return self.tokenizer.decode(cut_middle(self.plain(text), most))

    def _turns_that_fit(
        self, turns: tuple[Turn, ...], max_tokens: int, room: int, ids_of: Callable[[Sequence[Turn]], Ids]
    ) -> tuple[Turn, ...]:
        """The oldest exchanges go first. A system prompt stays, and loses its middle only if it must."""
        system = turns[:1] if turns and turns[0][0] == "system" else ()
        others = tuple((role, self._shortened(said, max_tokens)) for role, said in turns[len(system) :])
        if not turns or len(ids_of(system + others)) <= room:
            return system + others
        if system and len(ids_of(system)) > room:
            system = (("system", self._shortened(system[0][1], max(1, room // 2))),)
        firsts = range(0, len(others), 2)
        dropped = bisect_left(firsts, True, key=lambda first: len(ids_of(system + others[first:])) <= room)
        return system + others[2 * dropped :]

    def _conversation(self, turns: tuple[Turn, ...], max_tokens: int, most: int) -> tuple[Ids, Ids, bool]:
        """The ids before and after the last text, and whether anything was lost."""
        kept = self._turns_that_fit(turns, max_tokens, most, lambda some: sum(self._around(some), ()))
        return *self._around(kept), kept != turns

    def _around(self, turns: Sequence[Turn]) -> tuple[Ids, Ids]:
        if self.chat:
            return self._chats[0].around(turns, self.gap(None, True))
        head = self.head
        for number, (role, said) in enumerate(turns):
            head += self._ids(("\n" if number else "") + _SPEAKERS[role]) + self.plain(said)
        has_speakers = any(role != "system" for role, _ in turns)
        return head + self._ids("\nUser: " if has_speakers else "\n" if turns else ""), self.tail

    def _no_room(self) -> UnusableTask:
        return UnusableTask(
            f"The prompt, template and answer leave no room for text in this model's {self.limit} "
            "positions. Use a shorter prompt or template."
        )


def _one_begins_another(answers: Sequence[Ids]) -> bool:
    ordered = sorted(set(answers))
    return any(b[: len(a)] == a for a, b in pairwise(ordered))
