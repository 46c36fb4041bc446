"""What the reward model learns from answers that are no plain picks."""

import math
import operator
import random

import pytest
import torch
from test_reward_model import untrained

from preftune.compute.seeding import seeded
from preftune.labels.store import Example, Pick, Rejection
from preftune.reward.lessons import Contrast, against_other_prompts, against_rejected, against_samples
from preftune.reward.norms import Norms
from preftune.reward.training import fit_head, frozen_questions
from preftune.reward.validation import validate

WORDS = ["door", "rain", "night", "house", "train", "letter", "garden", "river"]


def fitted(name, lessons, **settings):
    model = untrained(name, kind="head", **settings)
    fit_head(model, lessons, frozen_questions(model, lessons), seeded(0))
    return model


def test_contrasts_by_hand():
    good = [Example("p", "yes"), Example("q", "no")]
    assert against_samples(good, [["a", "yes", "a"], ["no"]]) == [Contrast("p", ["yes", "a"], "p")]
    rejections = [Rejection("r", ["a", "b", "a"]), Rejection("p", ["c"])]
    assert against_rejected(good[:1], rejections, 0) == [Contrast("p", ["yes", "a", "b"], "r")]
    assert sorted(against_other_prompts(good, 0)) == [
        Contrast("p", ["yes"] * 2, "q"),
        Contrast("q", ["no"] * 2, "p"),
    ]


def test_all_bad_teaches_what_no_pick_shows(tiny):
    """The picks never meet a digit, and every reply with one was all bad."""
    chance = random.Random(0)
    picks = [Pick(f"Day {n}", [f" {word}" for word in chance.sample(WORDS, 4)], 0) for n in range(24)]
    rejections = [
        Rejection(f"Day {n}", [f" {w} {n}" for w in chance.sample(WORDS, 4)]) for n in range(30, 42)
    ]
    model = fitted(
        tiny, picks + against_rejected([Example(p.prompt, p.candidates[0]) for p in picks], rejections, 0)
    )
    plain, with_digits = (model(["Day 99"] * 8, [f" {word}{end}" for word in WORDS]) for end in ("", " 57"))
    assert all(map(operator.gt, plain, with_digits))


def test_other_prompts_teach_relevance(tiny_chat, tiny_encoder):
    chance = random.Random(0)
    good = [
        Example(f"{a} and {b}", f"The {a}, the {b}")
        for a, b in (chance.sample(WORDS[:6], 2) for _ in range(40))
    ]
    model = fitted(tiny_chat, against_other_prompts(good, 0), relevance=True, encoder=tiny_encoder)
    own, other = model(["garden and river", "door and rain"], ["The garden, the river"] * 2)
    assert own > other


def test_accuracy_counts_only_picks_among_sampled_replies():
    lessons = [
        Pick("p", "ab", 0),
        Pick("q", "ab", 0),
        Pick("r", "abc", 2, written=True),
        Contrast("s", "ab", "t"),
    ]
    scores = torch.tensor([[1, 0, -torch.inf], [0, 1, -torch.inf], [0, 0, 1], [1, 0, -torch.inf]])
    result = validate([(1, scores), (2, scores)], lessons)
    assert (result.accuracy, result.picks, result.chance) == (0.5, 2, 0.5)


def test_norms_by_hand():
    norms = Norms.of(["x" * size for size in (*range(1, 10), 99)], [0.2, 0.9, 0.5])
    assert norms == (0.5, 9)
    assert norms.excess_length(["", "x" * 9, "x" * 19])[:, 0].tolist() == pytest.approx([0, 0, math.log(2)])


def test_echoing_the_prompt_is_no_nearer_than_an_accepted_reply(tiny_chat, tiny_encoder):
    model = untrained(tiny_chat, kind="head", relevance=True, encoder=tiny_encoder)
    model.learn_norms([Example("The old door", "It opened")])
    nearness = model.features(["The old door"] * 2, ["It opened", "The old door"])[
        :, -model.views.meaning - 1
    ]
    assert nearness.tolist() == pytest.approx([model.norms.nearness] * 2) and model.norms.nearness < 0.99
