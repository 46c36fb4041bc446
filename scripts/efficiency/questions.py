"""Model-labelled questions for the label experiments, sampled once and kept in a folder."""

import random
from pathlib import Path
from typing import NamedTuple

import torch

from preftune import Bench, Run
from preftune.compute.device import placement
from preftune.compute.seeding import prompts_at, seeded
from preftune.data.files import read_json, write_json
from preftune.labels.functions import load_function
from preftune.labels.scorers import Scorer, pick_best, score_groups
from preftune.labels.store import Pick
from preftune.ppo.preference import choice_accuracy
from preftune.reward.classifier import load_scorer
from preftune.reward.model import RewardModel
from preftune.runner.steps import Runner

SETTINGS = {"seed": 1, "eval.prompts": 150}
SIZES = {"train": 2000, "held_out": 600}
CRITERIA = ("sentiment", "descriptiveness")


class Question(NamedTuple):
    prompt: str
    candidates: list[str]
    scores: dict[str, list[float]]  # by criterion


def load_questions(folder: Path) -> tuple[Run, list[Question], list[Question]]:
    """The run, the questions to train on, and questions on other prompts to test on."""
    run, path = Run.create("quickstart", folder / "run", SETTINGS), folder / "questions.json"
    with (runner := Runner(run)).working():
        runner.prompts()
    if not path.exists():
        write_json(path, [_sample(run, part, size) for part, size in SIZES.items()])
    train, test = ([Question(*fields) for fields in part] for part in read_json(path))
    return run, train, test


def judge(run: Run) -> Scorer:
    return load_scorer(run.config.labeler, placement(run.config).device)


def answer(questions: list[Question], criterion: str, errors: float = 0, seed: int = 0) -> list[Pick]:
    """On a share `errors` of the questions, the labeler picks one of the other three."""
    rng, picks = random.Random(seed), []
    for number, question in enumerate(questions):
        best = pick_best(question.scores[criterion], number)
        best = (best + rng.randint(1, 3) * (rng.random() < errors)) % 4
        picks.append(Pick(question.prompt, question.candidates, best))
    return picks


def accuracy(model: RewardModel, picks: list[Pick]) -> float:
    scores = score_groups(model, [pick.prompt for pick in picks], [pick.candidates for pick in picks])
    return choice_accuracy(torch.tensor(scores), torch.tensor([pick.best for pick in picks]))


def _sample(run: Run, part: str, size: int) -> list[Question]:
    prompts = prompts_at(getattr(run.prompts, part), 0, size, part)
    groups = Bench(run).reference.draw_complete(prompts, 4, seeded(part))
    texts = [[reply.text for reply in group] for group in groups]
    judges = judge(run), load_function("preftune.labels.criteria:descriptiveness")
    scores = zip(*(score_groups(judge, prompts, texts) for judge in judges), strict=True)
    return [
        Question(prompt, candidates, dict(zip(CRITERIA, pair, strict=True)))
        for prompt, candidates, pair in zip(prompts, texts, scores, strict=True)
    ]
