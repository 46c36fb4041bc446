import json
import math
import random
import shutil
import subprocess
import sys
import zlib
from statistics import fmean

import pytest
import torch
from tiny_models import save_tiny_model
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, pipeline

from preftune.compute.device import choose_placement
from preftune.compute.seeding import seeded
from preftune.config import Labeler, Reward
from preftune.errors import PreftuneError
from preftune.labels.store import Pick
from preftune.lm.model import LanguageModel
from preftune.ppo.preference import choice_accuracy, choice_loss
from preftune.report.intervals import wilson_interval
from preftune.reward import head
from preftune.reward.classifier import Classifier
from preftune.reward.head import Questions, estimate_prior, fit_weights
from preftune.reward.lessons import informative
from preftune.reward.model import RewardModel, Views
from preftune.reward.surface import surface
from preftune.reward.training import (
    choose_and_score,
    fine_tune,
    fit_head,
    fit_head_then_trunk,
    frozen_questions,
)
from preftune.reward.validation import assign_folds, by_question, validate, winners
from preftune.run.recipes import build_config
from preftune.tuning.tuner import Tuner

CPU = choose_placement("cpu", "fp32")


def untrained(name, **settings):
    return RewardModel.untrained(name, Reward(**{"encoder": ""} | settings), CPU, seeded(0))


def picks_of(count, is_consistent=True):
    """2, 3 and 4 candidates. The consistent winner is the one that ends in a happy word."""
    rng, picks = random.Random(0), []
    for number in range(count):
        texts = [
            f" {rng.randrange(10**4)} {word}" for word in ("sun", "rain", "mud", "ice")[: 2 + number % 3]
        ]
        order = rng.sample(texts, len(texts))
        best = order.index(texts[0]) if is_consistent else rng.randrange(len(texts))
        picks.append(Pick(f"Day {number}", order, best))
    return picks


@pytest.mark.parametrize("kind", ["head", "full"])
@pytest.mark.parametrize("is_consistent", [True, False])
def test_a_taste_is_learned_and_noise_is_called_chance(tiny, kind, is_consistent):
    model, picks = untrained(tiny, kind=kind), picks_of(240, is_consistent)
    if kind == "head":
        validation = fit_head(model, picks, frozen_questions(model, picks), seeded(0))
        assert validation.chance == pytest.approx((1 / 2 + 1 / 3 + 1 / 4) / 3)
    else:
        validation = fine_tune(model, picks, Reward(lr=3e-3), seeded(0), lambda done: None)
    assert validation.beats_chance == is_consistent
    if is_consistent:
        sun, mud = model(["New day"] * 2, [" 5 sun", " 5 mud"])
        assert validation.accuracy > 0.9
        assert sun > mud


@pytest.mark.parametrize("kind", ["head", "full"])
def test_a_text_scores_the_same_alone_and_among_others(any_tiny, tiny_encoder, kind):
    model = untrained(any_tiny, kind=kind, encoder=tiny_encoder)
    prompts, replies = ["A", "A", "A", " the" * 40], [" one", "", " and then some more" * 20, " two"]
    alone = [model([prompt], [reply])[0] for prompt, reply in zip(prompts, replies, strict=True)]
    assert model(prompts, replies) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("prompt", [" the" * 600, "A"])
def test_long_candidates_keep_their_endings(tiny, prompt):
    shared = " the" * 600 if prompt == "A" else ""
    model = untrained(tiny, kind="full", max_tokens=512)
    endings = [" a", "!", "?", "x"]
    scores = model([prompt] * 4, [shared + ending for ending in endings])
    assert scores == pytest.approx(model([" the" * 511] * 4, endings), abs=1e-5)
    assert max(scores) - min(scores) > 0.01


def test_another_tokenizers_reward_scores_in_ppo_as_it_does_alone(tiny, tmp_path):
    reward = untrained(save_tiny_model(tmp_path, "llama", vocabulary=300))
    config = build_config({"ppo.batch": 4, "ppo.repetition_penalty": 0, "sampling.max_tokens": 6})
    policy = LanguageModel.load(tiny, CPU, 0.7, trainable=True)
    rollout = Tuner(policy, reward, ["The door"], config).roll_out(seeded(0))
    alone = [reward(["The door"], [text])[0] for text in rollout.texts]
    assert rollout.scores[0].tolist() == pytest.approx(alone, abs=1e-5)


def test_a_new_process_gives_the_same_scores_and_a_missing_head_is_an_error(tiny, tiny_encoder, tmp_path):
    model = untrained(tiny, encoder=str(shutil.copytree(tiny_encoder, tmp_path / "source")))
    model.head.gain.fill_(3)
    model.save(tmp_path)
    shutil.rmtree(tmp_path / "source")
    script = (
        "import sys; from preftune.reward.model import RewardModel, choose_placement;"
        "print(RewardModel.load(sys.argv[1], choose_placement('cpu', 'fp32'))(['A', 'B'], [' x', ' y']))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path])
    assert json.loads(printed) == pytest.approx(model(["A", "B"], [" x", " y"]), abs=1e-6)
    (tmp_path / "head.safetensors").unlink()
    with pytest.raises(PreftuneError, match="no usable head"):
        RewardModel.load(tmp_path, CPU)


def test_folds_never_share_a_prompt():
    picks = picks_of(20) * 3
    folds = assign_folds(picks, 5, seeded(0)).tolist()
    assert len({(pick.prompt, fold) for pick, fold in zip(picks, folds, strict=True)}) == 20
    assert set(folds) == set(range(5))


def test_identical_candidates_are_merged():
    picks = [Pick("p", ["a", "b", "a", "b"], 3), Pick("q", ["a"] * 4, 1)]
    assert informative(picks) == [Pick("p", ["a", "b"], 1)]


def test_a_classifier_scores_the_log_odds_of_its_label(tmp_path):
    name = save_tiny_model(
        tmp_path, auto_class=AutoModelForSequenceClassification, id2label={0: "SAD", 1: "GLAD", 2: "FLAT"}
    )
    settings = Labeler(kind="classifier", classifier=name, label="glad")
    (score,) = Classifier(settings, CPU.device)(["The door"], [" opened"])
    labels = pipeline("text-classification", name, top_k=None, device="cpu")("The door opened")[0]
    expected = next(entry["score"] for entry in labels if entry["label"] == "GLAD")
    assert torch.tensor(score).sigmoid() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(PreftuneError, match="SAD, GLAD, FLAT"):
        Classifier(settings.model_copy(update={"label": "happy"}), CPU.device)


@pytest.mark.parametrize("count", [200, 600])  # one block of evidence, and three
@pytest.mark.parametrize("useful", range(3))
def test_the_view_that_explains_the_picks_gets_the_widest_prior(useful, count):
    sizes = [16, 4, 30]
    features = torch.randn(count, 4, 50, generator=seeded(0))
    picks = [Pick("p", "abcd", best) for best in features.split(sizes, 2)[useful].sum(-1).argmax(1).tolist()]
    widths = estimate_prior(Questions.of(features.flatten(0, 1), picks, Views(sizes))).widths
    widths = torch.stack([view.mean() for view in widths.split(sizes)]).sort()
    assert widths.indices[-1] == useful
    assert widths.values[-1] > 3 * widths.values[-2]


def test_a_taste_along_the_main_direction_of_meaning_takes_fewer_picks():
    taste = torch.nn.functional.normalize(torch.randn(100, generator=seeded(0)), dim=0)
    features = torch.randn(120, 100, generator=seeded(1))
    features += 2 * (features @ taste)[:, None] * taste
    picks = [Pick("p", "abcd", best) for best in (features @ taste).view(30, 4).argmax(1).tolist()]
    plain, mixed = (Questions.of(features, picks, Views([100], meaning)) for meaning in (0, 100))
    errors = [1 - torch.cosine_similarity(fit_weights(questions), taste, 0) for questions in (plain, mixed)]
    assert errors[1] < 0.7 * errors[0]
    prior = estimate_prior(mixed)
    assert_close(prior.scaled(features) @ taste, features @ prior.weights(taste))


@pytest.mark.parametrize("room", [1000, 400_000])  # for no part of the features, and for half
def test_many_picks_features_take_half_the_memory_and_give_the_same_head(tiny, monkeypatch, room):
    model, picks, results = untrained(tiny, kind="head"), picks_of(60), []
    for limit in (head.EXACT_BYTES, room):
        monkeypatch.setattr(head, "EXACT_BYTES", limit)
        questions = frozen_questions(model, picks)
        loss = fit_head(model, picks, questions, seeded(0)).loss
        results.append((questions.features.nbytes, loss, model.head.weight.detach().clone()))
    (size, loss, weight), (half, rounded_loss, rounded) = results
    assert (2 * half, rounded_loss) == (size, pytest.approx(loss, abs=0.005))
    assert (rounded - weight).norm() < 0.02 * weight.norm()


def test_the_surface_of_a_reply_by_hand():
    reply, empty = surface(["The cat"] * 2, ["\nA cat, a 7!", ""])
    style = [math.log(13), math.log(5), 6 / 4, 3 / 4, 1 / 4, 20 / 12, 10 / 12, 10 / 12, 1]
    assert reply[:9].tolist() == pytest.approx(style)
    buckets = [zlib.crc32(letters) % 1024 for letters in (b" a ", b" ca", b"cat", b"at ", b" 7 ")]
    assert reply[9:].nonzero()[:, 0].tolist() == sorted(buckets)
    assert not empty.any()


def test_the_encoders_view_is_its_mean_state(tiny, tiny_encoder):
    replies = [" one", " and then some more"]
    features = untrained(tiny, encoder=tiny_encoder).features(["A", "B"], replies)
    states = pipeline("feature-extraction", tiny_encoder, device="cpu")(replies, return_tensors=True)
    assert_close(features[:, -32:], torch.cat([state.mean(1) for state in states]))


@pytest.mark.parametrize(("lr", "pays"), [(3e-3, True), (-3e-3, False)])
def test_the_trunk_is_kept_only_where_validation_says_that_it_pays(tiny, lr, pays):
    # The winner depends on the prompt, which a frozen random trunk shows only dimly.
    rng, picks = random.Random(0), []
    for number in range(600):
        texts = [f" {rng.randrange(10**4)} {word}" for word in ("sun", "mud")]
        picks.append(Pick(f"{number} {('day', 'day', 'night')[number % 3]}", texts, int(number % 3 == 2)))
    model, head_only = untrained(tiny), untrained(tiny, kind="head")
    questions = frozen_questions(model, picks)
    settings = Reward().model_copy(update={"lr": lr, "epochs": 2})  # a negative rate makes the trunk worse
    validation = fit_head_then_trunk(model, picks, questions, settings, seeded(0), lambda share: None)
    before = fit_head(head_only, picks, questions, seeded(0))
    texts = ["New night"] * 2, [" 5 sun", " 5 mud"]
    assert validation.trunk_is_tuned == pays
    assert (validation.loss < before.loss / 2) == pays
    assert (model(*texts) == pytest.approx(head_only(*texts), abs=1e-4)) != pays


def test_the_learning_curve_and_the_share_of_length_by_hand():
    picks = [Pick(f"p{n}", ["a", "bb", "ccc"], 2 if n else 0) for n in range(10)]
    flat, by_length, middle = (
        by_question(torch.tensor(scores * 10), torch.full((10,), 3))
        for scores in ([0.0, 0, 0], [0.0, 1, 2], [0.0, 1, 0])
    )
    rising = validate([(5, flat), (10, by_length)], picks)
    assert rising.curve == [(5, pytest.approx(1 / 3)), (10, pytest.approx(0.9))]
    assert (rising.length_share, rising.longest_wins) == pytest.approx((1, 0.9))
    assert rising.is_still_learning
    level = validate([(5, middle), (10, middle)], picks)
    assert (level.length_share, level.is_still_learning) == (pytest.approx(0, abs=1e-6), False)


def test_the_choice_between_head_and_trunk_does_not_flatter_the_reported_accuracy():
    picks, reported, naive = [Pick(f"p{n}", "ab", 0) for n in range(20)], [], []
    for seed in range(400):  # two models that both guess
        plain, tuned = torch.randn(2, 20, 2, generator=seeded(seed))
        pays, scores = choose_and_score(plain, tuned, picks)
        reported.append(choice_accuracy(scores, winners(picks)))
        naive.append(choice_accuracy(tuned if pays else plain, winners(picks)))
    assert fmean(reported) == pytest.approx(0.5, abs=0.015)
    assert fmean(naive) > 0.54


def test_tuning_the_trunk_reads_the_frozen_views_only_once(tiny, tiny_encoder, monkeypatch):
    model, picks = untrained(tiny, encoder=tiny_encoder), picks_of(30)
    questions = frozen_questions(model, picks)
    monkeypatch.setattr(model, "features", None)
    fast = fit_head_then_trunk(model, picks, questions, Reward(lr=0), seeded(0), lambda share: None)
    held = assign_folds(picks, 5, seeded(0)) == 0
    plain = questions.where(held).scores(fit_weights(questions.where(~held)))
    assert fast.loss == pytest.approx(float(choice_loss(plain, questions.best[held])), abs=1e-4)


def test_picks_on_one_prompt_do_not_narrow_the_interval():
    def interval(prompts):
        picks = [Pick(prompts(n), [f"a{n}", f"b{n}"], n % 4 // 3) for n in range(400)]
        scores = torch.tensor([[1.0, 0]] * 400)
        return validate([(1, scores), (2, scores)], picks).accuracy_ci

    assert interval(str) == pytest.approx(wilson_interval(0.75, 400))
    assert interval(lambda n: str(n % 20)) == pytest.approx(wilson_interval(0.75, 20))
