"""Stored answers, ready to train on: with prompts built as in PPO, and none that is set aside."""

from collections.abc import Sequence
from itertools import chain

from preftune.config import Config
from preftune.data.splitting import set_aside_keys, text_key
from preftune.labels.store import Example, Pick, Rejection
from preftune.lm.fitting import Fitter
from preftune.results import Split


class Framer:
    def __init__(self, config: Config, split: Split) -> None:
        self.fitter, self.settings, self.is_chat = Fitter.load(config), config.prompts, split.chat
        self.set_aside = set_aside_keys(split, config.prompts)

    def __call__[Answer: (Pick, Rejection, Example)](
        self, imported: Sequence[Answer], own: Sequence[Answer] = ()
    ) -> list[Answer]:
        """In an order that follows from their texts alone."""
        fitted = self.fitter.fit([answer.prompt for answer in imported]).prompts
        fitted += [answer.prompt for answer in own]
        kept = [
            answer._replace(prompt=prompt)
            for answer, prompt in zip(chain(imported, own), fitted, strict=True)
            if self.set_aside.isdisjoint(text_key(text, self.settings) for text in {answer.prompt, prompt})
        ]
        return sorted(kept, key=lambda answer: answer.key)

    def picks(self, imported: Sequence[Pick], own: Sequence[Pick]) -> list[Pick]:
        return [
            pick._replace(candidates=[*pick.candidates[:-1], self._as_sampled(pick.candidates[-1])])
            if pick.written
            else pick
            for pick in self(imported, own)
        ]

    def examples(self, imported: Sequence[Example], own: Sequence[Example] = ()) -> list[Example]:
        return [Example(prompt, self._as_sampled(reply)) for prompt, reply in self(imported, own)]

    def _as_sampled(self, reply: str) -> str:
        """A base model's reply follows a space. Without it, the reward would tell written ones by that."""
        return " " * (not self.is_chat) + reply.strip()
