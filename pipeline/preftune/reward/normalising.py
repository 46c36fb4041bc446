"""The gain and bias that give a reward mean 0 and variance 1 on samples from ρ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple

from preftune.compute import ranks
from preftune.compute.seeding import prompts_at, seeded
from preftune.config import CANDIDATES
from preftune.labels.scorers import Scorer, score_groups
from preftune.lm.sampling import Sampler


class Samples(NamedTuple):
    prompts: list[str]
    replies: list[list[str]]


@dataclass(frozen=True)
class Normalised:
    scorer: Scorer
    gain: float
    bias: float

    def __call__(self, prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
        return [self.gain * score + self.bias for score in self.scorer(prompts, replies)]


def reference_samples(sampler: Sampler, prompts: Sequence[str], count: int, seed: int) -> Samples:
    chosen = prompts_at(prompts, 0, math.ceil(count / CANDIDATES), (seed, "normalise"))
    groups = sampler.draw(chosen, CANDIDATES, seeded(seed, "normalise"))
    # PPO scores only the replies that had a place to cut, so they set the scale, unless they are too few.
    has_enough = sum(reply.is_shown for group in groups for reply in group) >= count / 4
    return Samples(chosen, [[r.text for r in group if r.is_shown or not has_enough] for group in groups])


def normalise(scorer: Scorer, samples: Samples) -> Normalised:
    """A reward that is constant on the samples is only shifted."""
    scores = [score for group in score_groups(scorer, *samples) for score in group]
    scores = ranks.gathered(scores)[0]
    gain = 1 / (pstdev(scores) or 1)
    return Normalised(scorer, gain, -gain * fmean(scores))
