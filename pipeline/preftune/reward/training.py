"""Fits a reward model to picks: a head first and then the trunk if that pays, or the paper's way."""

import math
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from preftune.compute import ranks
from preftune.compute.memory import explaining_training_memory
from preftune.compute.optimizer import MasterAdam
from preftune.config import Reward
from preftune.lm.packing import batches_by_size
from preftune.ppo.preference import choice_loss
from preftune.results import Validation
from preftune.reward.head import Questions, cross_validate, feature_dtype, fit_weights, growing_fits
from preftune.reward.lessons import Lesson, prompts_of
from preftune.reward.model import RewardModel
from preftune.reward.normalising import Samples, normalise
from preftune.reward.validation import (
    CURVE_SHARES,
    FOLDS,
    assign_folds,
    by_question,
    candidate_counts,
    centred,
    subject,
    validate,
    winners,
)

MAX_VALIDATION_PICKS = 1000
CHUNK_PICKS, TOKENS_A_PICK = 128, 64  # a chunk should fill several passes
Show = Callable[[float], None]  # takes the share of the work that is done


def fit_head(
    model: RewardModel, picks: Sequence[Lesson], questions: Questions, generator: torch.Generator
) -> Validation:
    """`questions` are the picks' `frozen_questions`."""
    folds = assign_folds(picks, FOLDS, generator)
    model.head.weight.data.copy_(fit_weights(questions))
    return validate(cross_validate(questions, folds, generator), picks)


def fit_head_then_trunk(
    model: RewardModel,
    picks: Sequence[Lesson],
    questions: Questions,
    settings: Reward,
    generator: torch.Generator,
    show: Show,
) -> Validation:
    """The tuned trunk stays only if it beats the head alone on picks that neither has seen."""
    held, training, validation = _set_aside(picks, generator)
    fits = list(growing_fits(questions, ~held, generator))
    curve, weight = [(size, questions.where(held).scores(fit)) for size, fit in fits], fits[-1][1]
    fixed = questions.scores(weight.where(torch.arange(len(weight)) >= model.trunk_width, 0))
    head_alone = fit_weights(questions)
    del questions  # training needs its memory
    # The head has its own scale for each feature, which Adam's equal steps would wreck.
    model.head.requires_grad_(False).weight.copy_(weight)
    untuned = [exact.to("cpu", copy=True) for exact in model.exact_weights]
    train_on(model, training, settings, generator, lambda share: show(0.8 * share), fixed=fixed[~held])
    tuned = _scores(model, validation, fixed[held])
    pays, scores = choose_and_score(curve[-1][1], tuned, validation)
    if pays := ranks.gathered(pays)[0]:
        lr = settings.lr / 2
        train_on(model, validation, settings, generator, lambda s: show(0.8 + 0.2 * s), lr, fixed[held])
    else:
        model.set_trunk(untuned)
        model.head.weight.copy_(head_alone)
    return validate([*curve[:-1], (len(training), scores)], validation).but(trunk_is_tuned=pays)


def choose_and_score(head: Tensor, tuned: Tensor, picks: Sequence[Lesson]) -> tuple[bool, Tensor]:
    """Whether the tuned trunk's scores beat the head's, and scores that this choice does not flatter:
    each half of the prompts gets those of the model that the other half prefers."""
    best = winners(picks)

    def pays(chosen: Tensor) -> bool:
        return bool(choice_loss(tuned[chosen], best[chosen]) < choice_loss(head[chosen], best[chosen]))

    numbers = {name: number for number, name in enumerate(dict.fromkeys(map(subject, picks)))}
    half = torch.tensor([numbers[subject(pick)] % 2 == 0 for pick in picks])
    return pays(half | ~half), tuned.where(torch.where(half, pays(~half), pays(half))[:, None], head)


def fine_tune(
    model: RewardModel, picks: Sequence[Lesson], settings: Reward, generator: torch.Generator, show: Show
) -> Validation:
    """The paper's: train on most of the picks, and validate on the rest."""
    _, training, validation = _set_aside(picks, generator)
    curve: list[tuple[int, Tensor]] = []

    def watch(share: float) -> None:
        show(share)
        if due := sum(share >= point for point in CURVE_SHARES[len(curve) :]):
            seen = round(min(1, share * settings.epochs) * len(training))
            curve.extend([(seen, _scores(model, validation))] * due)

    train_on(model, training, settings, generator, watch)
    return validate(curve, validation).but(trunk_is_tuned=True)


def train_on(
    model: RewardModel,
    picks: Sequence[Lesson],
    settings: Reward,
    generator: torch.Generator,
    show: Show,
    lr: float | None = None,
    fixed: Tensor | None = None,
) -> None:
    """Train all that is not frozen, with the learning rate falling linearly to 0.

    `fixed` [question, candidate] is the part of the scores that comes from views other than the trunk's.
    """
    weights = [weight for weight in model.trunk.parameters() if weight.requires_grad]
    head, lr = [model.head.weight] * model.head.weight.requires_grad, lr or settings.lr
    optimizer = MasterAdam([*weights, *head], [*model.exact_weights, *head], lr=lr)
    batches = [
        batch
        for _ in range(settings.epochs)
        for batch in torch.randperm(len(picks), generator=generator).split(settings.batch)
    ]
    for step, batch in enumerate(batches):
        mine = ranks.share(batch)
        sizes = [model.size(picks[index].prompt, picks[index].candidates) for index in mine]
        with explaining_training_memory(model.batch_tokens):
            for microbatch in batches_by_size(sizes, model.batch_tokens):
                chosen = [picks[index] for index in mine[microbatch]]
                scores = _trunk_scores(model, chosen, None if fixed is None else fixed[mine[microbatch]])
                loss = choice_loss(scores, winners(chosen).to(scores.device))
                optimizer.backward(loss * len(chosen) / len(batch))
            optimizer.lr = lr * (1 - step / len(batches))
            optimizer.step()
        show((step + 1) / len(batches))


def normalise_head(model: RewardModel, samples: Samples) -> None:
    fit = normalise(model, samples)
    model.head.gain.mul_(fit.gain)
    model.head.bias.mul_(fit.gain).add_(fit.bias)


def frozen_questions(
    model: RewardModel, picks: Sequence[Lesson], show: Show = lambda share: None
) -> Questions:
    """Each chunk goes straight to its place, since the whole can take gigabytes."""
    rows, end = sum(len(pick.candidates) for pick in picks), 0
    features = model.head.weight.new_empty(
        rows, sum(model.views.sizes), dtype=feature_dtype(rows, model.views)
    )
    for start in range(0, len(picks), size := _picks_a_chunk(model)):
        chunk = picks[start : start + size]
        part = centred(frozen_features(model, chunk), candidate_counts(chunk))
        features[end : (end := end + len(part))] = part
        show((start + len(chunk)) / len(picks))
    return Questions.of_centred(features, picks, model.views)


@torch.no_grad()
def frozen_features(model: RewardModel, picks: Sequence[Lesson]) -> Tensor:
    """[candidate, D]."""
    return torch.cat(ranks.spread(lambda share: [model.features(*_texts(share))], picks))


def _picks_a_chunk(model: RewardModel) -> int:
    return max(CHUNK_PICKS, ranks.gathered(model.batch_tokens)[0] // TOKENS_A_PICK)


def _set_aside(
    picks: Sequence[Lesson], generator: torch.Generator
) -> tuple[Tensor, list[Lesson], list[Lesson]]:
    """Which picks are held out, then the training picks and the held-out ones."""
    held = assign_folds(picks, max(FOLDS, len(picks) // MAX_VALIDATION_PICKS), generator) == 0
    return held, list(compress(picks, ~held)), list(compress(picks, held))


@torch.no_grad()
def _scores(model: RewardModel, picks: Sequence[Lesson], fixed: Tensor | None = None) -> Tensor:
    """On the CPU."""

    def rows(chosen: Tensor) -> Sequence[Tensor]:
        scores = _trunk_scores(model, [picks[i] for i in chosen], None if fixed is None else fixed[chosen])
        return scores.cpu().unbind()

    chunks = torch.arange(len(picks)).split(_picks_a_chunk(model))
    return pad_sequence([row for chunk in chunks for row in ranks.spread(rows, chunk)], True, -math.inf)


def _trunk_scores(model: RewardModel, picks: Sequence[Lesson], fixed: Tensor | None) -> Tensor:
    head, features = model.head, model.trunk_features(*_texts(picks))
    scores = by_question(head.gain * (features @ head.weight[: model.trunk_width]), candidate_counts(picks))
    return scores if fixed is None else scores + fixed[:, : scores.shape[1]].to(scores.device)


def _texts(picks: Sequence[Lesson]) -> tuple[list[str], list[str]]:
    """A prompt for each candidate, and the candidates."""
    return [prompt for p in picks for prompt in prompts_of(p)], [text for p in picks for text in p.candidates]
