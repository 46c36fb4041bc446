"""How good a reward model is, on prompts that it was not fitted to. Scores are [question, candidate]."""

import math
from collections.abc import Sequence
from itertools import compress
from statistics import fmean

import torch
from torch import Tensor

from preftune.errors import PreftuneError
from preftune.ppo.preference import choice_accuracy, choice_credits, choice_loss
from preftune.report.intervals import Z, grouped_interval, grouped_variance
from preftune.results import Validation
from preftune.reward.lessons import Lesson, is_a_test

FOLDS = 5
CURVE_SHARES = (0.25, 0.5, 1.0)


def subject(pick: Lesson) -> str:
    """Picks on one prompt are not independent. With no prompt, picks on one question are not."""
    return pick.prompt or min(pick.candidates)


def assign_folds(picks: Sequence[Lesson], folds: int, generator: torch.Generator) -> Tensor:
    """All picks on one subject share a fold."""
    keys = list(map(subject, picks))
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < 2:
        raise PreftuneError(
            f"a reward model needs labels on at least 2 prompts, and there are {len(distinct)}"
        )
    order = torch.randperm(len(distinct), generator=generator) % folds
    fold = dict(zip(distinct, order.tolist(), strict=True))
    return torch.tensor([fold[key] for key in keys])


def winners(picks: Sequence[Lesson]) -> Tensor:
    return torch.tensor([pick.best for pick in picks])


def by_question(values: Tensor, counts: Tensor) -> Tensor:
    """From one value a candidate to [question, candidate], with -inf for padding."""
    real = (torch.arange(int(counts.max())) < counts[:, None]).to(values.device)
    return values.new_full(real.shape, -math.inf).masked_scatter(real, values)


def candidate_counts(picks: Sequence[Lesson]) -> Tensor:
    return torch.tensor([len(pick.candidates) for pick in picks])


def centred(values: Tensor, counts: Tensor) -> Tensor:
    """Takes each question's mean off its candidates' rows. The loss sees only their differences."""
    questions = torch.arange(len(counts)).repeat_interleave(counts).to(values.device)
    sums = values.new_zeros(len(counts), *values.shape[1:]).index_put_((questions,), values, accumulate=True)
    return values - (sums / counts.to(values).view(-1, *[1] * (values.ndim - 1)))[questions]


def validate(curve: Sequence[tuple[int, Tensor]], picks: Sequence[Lesson]) -> Validation:
    """`curve` holds the picks' scores after training on more and more other picks."""
    if any(tests := list(map(is_a_test, picks))):
        picks = list(compress(picks, tests))
        curve = [(size, scores[torch.tensor(tests)]) for size, scores in curve]
    best, counts, scores = winners(picks), candidate_counts(picks), curve[-1][1]
    accuracy, chance = choice_accuracy(scores, best), fmean(1 / len(pick.candidates) for pick in picks)
    subjects = list(map(subject, picks))
    interval = grouped_interval(choice_credits(scores, best).tolist(), subjects)
    gains = (scores.log_softmax(1) - curve[-2][1].log_softmax(1)).gather(1, best[:, None])[:, 0].tolist()
    lengths = torch.tensor([float(len(text)) for pick in picks for text in pick.candidates])
    pair = torch.stack([centred(lengths, counts), centred(scores[scores.isfinite()], counts)])
    return Validation(
        accuracy=accuracy,
        accuracy_ci=interval,
        chance=chance,
        loss=float(choice_loss(scores, best)),
        picks=len(picks),
        beats_chance=interval[0] > chance,
        curve=[(size, choice_accuracy(earlier, best)) for size, earlier in curve],
        is_still_learning=fmean(gains) > Z * math.sqrt(grouped_variance(gains, subjects)),
        length_share=float(pair.corrcoef()[0, 1].nan_to_num().square()),
        longest_wins=choice_accuracy(by_question(lengths, counts), best),
    )
