"""Sample: questions of 4 candidates on training prompts, from ρ at first and then from the latest π."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property

from preftune.compute.ranks import Shared
from preftune.compute.seeding import prompts_at, seeded
from preftune.config import CANDIDATES
from preftune.console import progress, say
from preftune.digest import derive_seed
from preftune.errors import PreftuneError
from preftune.labels.store import Question
from preftune.lm.sampling import Reply, Sampler
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.runner import models
from preftune.stages.warm_start import warm_start

CHUNK = 128  # questions sampled between two writes
MAX_FAILED_PROMPTS = 16
TUNED = [2, 3]  # the candidates of π, in a question that mixes both models


def sample(run: Run) -> None:
    """Store enough questions for the next round."""
    plan = Plan(run)
    with run.locked():
        asker, total = Asker(run), plan.own_labels_due()

        def ready() -> int:
            if plan.by_people:
                return plan.own_label_count() + run.store.count_unseen(asker.origin)
            return run.store.count_questions(asker.origin)

        if ready() >= total:
            return
        with progress("Sampling", total, ready()) as show:
            while (missing := total - ready()) > 0:
                asker.ask(min(CHUNK, missing))
                show(ready())
        say(f"Sampled: {run.store.count_questions(asker.origin)} questions")


class Asker:
    """Continues the run's sequence of training questions from where the store has it."""

    def __init__(self, run: Run) -> None:
        self.run, self.prompts = run, warm_start(run).train
        self.origin, self.is_tuned = Plan(run).origin(), bool(Plan(run).progress())

    @cached_property
    def reference(self) -> Shared[Sampler]:
        return Shared(models.load_sampler, models.settings(self.run).model, self.run.config)

    @cached_property
    def policy(self) -> Shared[Sampler]:
        folder = str(self.run.folder.resolve() / "policy")
        return Shared(models.load_sampler, folder, self.run.config) if self.is_tuned else self.reference

    def ask(self, count: int) -> None:
        """Add at least 1 and at most `count` questions."""
        start = self.run.store.next_position(self.origin)
        self.run.store.add_questions(self.origin, "train", first_questions(self._questions, start, count))

    def _questions(self, start: int, count: int) -> list[Question]:
        seed, labels = self.run.config.seed, self.run.config.labels
        prompts = prompts_at(self.prompts, start, count, (seed, "sample"))
        groups = self.policy.call(Sampler.draw_complete, prompts, CANDIDATES, seeded(seed, "sample", start))
        # Every other question for people has two replies of ρ, so that their picks also judge π.
        mixed = range(start % 2, count, 2) if self.is_tuned and Plan(self.run).by_people else range(0)
        if mixed:
            chosen, generator = [prompts[index] for index in mixed], seeded(seed, "mixed", start)
            for index, before in zip(
                mixed, self.reference.call(Sampler.draw_complete, chosen, 2, generator), strict=True
            ):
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
            )
            for position, (prompt, group) in enumerate(zip(prompts, groups, strict=True), start)
            if can_be_shown(group)
        ]


def can_be_shown(candidates: Sequence[Reply]) -> bool:
    return all(reply.complete for reply in candidates)


def first_questions(make: Callable[[int, int], list[Question]], start: int, count: int) -> list[Question]:
    """The first result of `make(position, count)` that is not empty."""
    for position in range(start, start + MAX_FAILED_PROMPTS, count):
        if questions := make(position, count):
            return questions
    raise PreftuneError(
        "the model's replies hardly ever have a place to cut: "
        "lower sampling.cut_after, raise sampling.max_tokens, or set sampling.cut_at to nothing"
    )
