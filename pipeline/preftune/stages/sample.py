"""Sample: questions of 4 candidates on training prompts, from ρ at first and then from the latest π."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from preftune.compute.ranks import Shared
from preftune.compute.seeding import prompts_at, seeded
from preftune.config import CANDIDATES, Config
from preftune.console import progress, say
from preftune.digest import derive_seed
from preftune.labels.store import Question, Store
from preftune.lm.asking import cut_off, first_questions, offer_a_choice
from preftune.lm.base import Source
from preftune.lm.sampling import Sampler
from preftune.results import Split

CHUNK = 128  # questions sampled between two writes
TUNED = [2, 3]  # the candidates of π, in a question that mixes both models


@dataclass
class Asker:
    """Continues a round's sequence of training questions from where the store has it."""

    config: Config
    split: Split
    store: Store
    origin: str
    start: Source  # ρ
    tuned: Source | None
    first: int  # the position at which the round starts, so that it takes the next prompts

    @cached_property
    def reference(self) -> Shared[Sampler]:
        return Shared(Sampler.load, self.config, self.start)

    @cached_property
    def policy(self) -> Shared[Sampler]:
        return Shared(Sampler.load, self.config, self.tuned) if self.tuned else self.reference

    def ask(self, count: int) -> None:
        """Add at least 1 and at most `count` questions."""
        start = self.store.next_position(self.origin, self.first)
        self.store.add_questions(self.origin, "train", first_questions(self._questions, start, count))

    def _questions(self, start: int, count: int) -> list[Question]:
        seed, labels = self.config.seed, self.config.labels
        prompts = prompts_at(self.split.train, start, count, (seed, "sample"))
        groups = self.policy.call(Sampler.draw_complete, prompts, CANDIDATES, seeded(seed, "sample", start))
        # Every other question for people has two replies of ρ, so that their picks also judge π.
        mixed = range(start % 2, count, 2) if self.tuned and self.config.labeler.kind == "human" else range(0)
        if mixed:
            chosen, generator = [prompts[index] for index in mixed], seeded(seed, "mixed", start)
            untuned = self.reference.call(Sampler.draw_complete, chosen, 2, generator)
            for index, before in zip(mixed, untuned, strict=True):
                groups[index][:2] = before

        def wanted(position: int) -> int:
            is_shared = random.Random(derive_seed(seed, "overlap", position)).random() < labels.overlap_share
            return labels.overlap if is_shared else 1

        return [
            Question(
                position,
                prompt,
                [reply.text for reply in group],
                TUNED * (position - start in mixed),
                wanted(position),
                self.split.keys[prompt],
                cut_off(group),
            )
            for position, (prompt, group) in enumerate(zip(prompts, groups, strict=True), start)
            if offer_a_choice(group)
        ]


def sample(asker: Asker, ready: Callable[[], int], total: int) -> None:
    """Until `ready()` reaches `total`."""
    with progress("Sampling", total, done := ready()) as show:
        while done < total:
            asker.ask(min(CHUNK, total - done))
            show(done := ready())
    say(f"Sampled: {asker.store.count_questions(asker.origin)} questions")
