"""From the reward of each reply to the score that PPO maximises."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from preftune.compute import ranks
from preftune.config import PPO
from preftune.labels.scorers import Scorer, score_groups
from preftune.lm.sampling import Reply
from preftune.report.text_stats import ngrams, repetition, split_words, text_stats

MAX_REPETITION_COST = 3.0  # or one looping reply would drown out the rest of its batch
REMEMBERED = 256  # earlier replies, whose phrases a new one should not lean on


def rewards(reward: Scorer, prompts: list[str], replies: list[list[Reply]], fallback: float) -> Tensor:
    """[P, K]. A reply that no labeler would be shown gets `fallback`."""
    texts = [[reply.text for reply in group if reply.is_shown] for group in replies]
    pairs = list(zip(prompts, texts, strict=True))
    scored = ranks.spread(lambda share: score_groups(reward, *zip(*share, strict=True)), pairs)
    scores = chain.from_iterable(scored)
    return torch.tensor([[next(scores) if r.is_shown else fallback for r in group] for group in replies])


def penalties(replies: list[Reply], earlier: list[str], settings: PPO) -> Tensor:
    """[N]: for repeating itself, and for repeating other replies."""
    # Words miss a run of blank lines, and tokens miss a repeat in another letter case.
    repeated = [max(text_stats([reply.text]).repetition, repetition([reply.tokens])) for reply in replies]
    within = (settings.repetition_penalty * torch.tensor(repeated)).clamp(max=MAX_REPETITION_COST)
    across = torch.tensor(sameness([reply.text for reply in replies], earlier))
    # Centred, since a reply that outlasts its siblings has no baseline to take off a shared offset.
    return within + settings.sameness_penalty * (across - across.mean())


def sameness(texts: Sequence[str], earlier: Sequence[str]) -> list[float]:
    """The share of each text's 2-grams that another text has too. One with none has nothing new."""
    phrases = [set(ngrams(split_words(text), 2)) for text in (*texts, *earlier)]
    counts = Counter(chain.from_iterable(phrases))
    return [1 - sum(counts[pair] == 1 for pair in own) / max(1, len(own)) for own in phrases[: len(texts)]]


def demote_incomplete(scores: Tensor, complete: Tensor, margin: float) -> Tensor:
    """[P, K]. A reply that ran into the token limit ends up `margin` or more under each whole sibling."""
    whole = scores.where(complete, torch.inf)
    worst = whole.amin(1, keepdim=True) if scores.shape[1] > 1 else whole.min()
    return scores.where(complete, scores.minimum(worst) - margin)
