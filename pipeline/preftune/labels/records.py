"""What the store takes in and gives out."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

PEOPLE = "people"  # the pool of people's answers for training
KNOWN = "known"  # the pool of their answers to questions with known answers
IMPORTED = "imported"  # the pool of imported answers, and the origin of their questions
EXAMPLES = "examples"  # the pool of imported replies whose questions have no candidates


class Question(NamedTuple):
    position: int
    prompt: str
    candidates: Sequence[str]
    marked: Sequence[int] = ()
    wanted: int = 1
    text_key: str | None = None
    cut: Sequence[int] = ()  # the candidates that hit the token limit


class Selection(NamedTuple):
    """Some of a pool's usable answers, oldest first. None lets any through."""

    pool: str
    limit: int = -1
    instruction: str | None = None
    origin: str | None = None


class Pick(NamedTuple):
    prompt: str
    candidates: Sequence[str]
    best: int
    marked: Sequence[int] = ()
    written: bool = False  # whether a person wrote the best, which then stands last
    cut: Sequence[int] = ()

    @property
    def key(self) -> str:
        """Of what it says, in whatever order its candidates stand."""
        return _key(self.prompt, self.candidates[self.best], *sorted(self.candidates))

    @property
    def marked_share(self) -> float:
        """Of the win. A winning text that is there both marked and unmarked gives each a part."""
        winners = [index for index, text in enumerate(self.candidates) if text == self.candidates[self.best]]
        return sum(index in self.marked for index in winners) / len(winners)


class Rejection(NamedTuple):
    """An answer of "all bad"."""

    prompt: str
    candidates: Sequence[str]

    @property
    def key(self) -> str:
        return _key(self.prompt, *sorted(self.candidates), kind=b"rejection")


class Example(NamedTuple):
    """A good reply, from a file."""

    prompt: str
    reply: str

    @property
    def key(self) -> str:
        return _key(self.prompt, self.reply, kind=b"example")


type Answer = Pick | Rejection | Example


def tidy_reply(text: str) -> str:
    """A person's own text, as it is stored."""
    return re.sub("\r\n?", "\n", text).strip()


def _key(*texts: str, kind: bytes = b"") -> str:
    return hashlib.blake2b("\0".join(texts).encode(), digest_size=5, person=kind).hexdigest()
