"""Texts made into prompts that fit a model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple, Self

from transformers import PreTrainedTokenizerBase

from preftune.config import Config, Prompts
from preftune.data.conversations import Messages, as_messages, pack, unpack
from preftune.data.sentences import sentences
from preftune.data.splitting import unwrap
from preftune.errors import PreftuneError
from preftune.lm.chat import encode_prompts
from preftune.lm.loading import context_length, load_config, load_tokenizer

TOKENIZER_BATCH = 1024
JOINT_TOKENS = 4  # text can split differently where it meets a prefix or suffix
MAX_CHARACTERS_A_TOKEN = 64  # bounds the work spent on text that trimming would drop


class Fitted(NamedTuple):
    prompts: list[str]
    trimmed: int


class Fitter:
    """Builds prompts that leave room for a reply: prefix, text, suffix, and any chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: Prompts, room: int) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        frame = self._length(settings.prefix + settings.suffix) - len(tokenizer("")["input_ids"])
        self.frame = frame + JOINT_TOKENS if frame else 0
        self.limit = min(settings.max_tokens, room - self.frame)
        if self.limit < min(2, settings.max_tokens):
            raise PreftuneError("sampling.max_tokens leaves no room for a prompt in the model's context")

    @classmethod
    def load(cls, config: Config) -> Self:
        room = context_length(load_config(config.model)) - config.sampling.max_tokens
        return cls(load_tokenizer(config.model, config.chat), config.prompts, room)

    def fit(self, texts: Sequence[str]) -> Fitted:
        settings, whole = self.settings, [unwrap(text, self.settings) for text in texts]
        recent = list(map(self._recent_turns, whole))
        plain = iter(
            trim([t for t in recent if not self._turns(t)], self.tokenizer, self.limit, settings.keep)
        )
        kept = [text if self._turns(text) else next(plain) for text in recent]
        return Fitted(
            [text if self._turns(text) else settings.prefix + text + settings.suffix for text in kept],
            sum(before != after for before, after in zip(whole, kept, strict=True)),
        )

    def _turns(self, prompt: str) -> Messages | None:
        """None for a prompt that is plain text to this model."""
        messages = as_messages(prompt) if self.tokenizer.chat_template else unpack(prompt)
        return messages if messages and pack(messages) != messages[0]["content"] else None

    def _recent_turns(self, prompt: str) -> str:
        """A long conversation loses its first exchanges, and at worst all but its last message."""
        while (turns := self._turns(prompt)) and self._length(prompt) > self.limit + self.frame:
            system, rest = turns[: turns[0]["role"] == "system"], turns[turns[0]["role"] == "system" :]
            # No more than this many turns can fit, which bounds the work on an endless conversation.
            rest = rest[max(2, (len(rest) - self.limit) // 2 * 2) :]
            prompt = pack(system + rest) if rest else turns[-1]["content"]
        return prompt

    def _length(self, prompt: str) -> int:
        return len(encode_prompts(self.tokenizer, [prompt])[0])


def trim(texts: list[str], tokenizer: PreTrainedTokenizerBase, limit: int, keep: str = "end") -> list[str]:
    prompts, most = [], limit * MAX_CHARACTERS_A_TOKEN
    for text, length in _with_lengths((t[-most:] if keep == "end" else t[:most] for t in texts), tokenizer):
        while length > limit:  # the remainder can split into tokens differently, so count again
            encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            spans, excess = encoded["offset_mapping"], length - limit
            text = text[spans[excess - 1][1] or 1 :] if keep == "end" else text[: spans[-excess][0]].rstrip()
            length = len(tokenizer(text, verbose=False)["input_ids"])
        prompts.append(text)
    return prompts


def passages(text: str, tokenizer: PreTrainedTokenizerBase, shortest: int, longest: int) -> Iterator[str]:
    """Runs of whole sentences. They never overlap, so a held-out one shares no text with the rest."""
    window: list[tuple[str, int]] = []
    for sentence in _with_lengths((" " + part for part in sentences(text)), tokenizer):
        window.append(sentence)
        while (size := sum(length for _, length in window)) > longest:
            window.pop(0)
        if size >= shortest:
            yield "".join(sentence for sentence, _ in window).strip()
            window = []


def _with_lengths(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, int]]:
    for batch in map(list, batched(texts, TOKENIZER_BATCH)):
        yield from zip(batch, map(len, tokenizer(batch, verbose=False)["input_ids"]), strict=True)
