"""report.html: one file that needs no network."""

from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from preftune.config import Config
from preftune.report.plots import learning_curve, training_curves
from preftune.report.summary import describe_curve, describe_labels
from preftune.report.verdict import verdict
from preftune.results import Background, Evaluation, TuningResult


def render_report(
    name: str,
    config: Config,
    background: Background,
    tuning: TuningResult,
    training: dict[str, Any],
    result: Evaluation,
) -> str:
    """`training` is what policy/training.json holds."""
    source, reward = Path(__file__).with_name("report.html.j2").read_text("utf-8"), background.reward
    return Template(source, autoescape=True, undefined=StrictUndefined).render(
        name=name,
        config=config,
        result=result,
        verdict=verdict(config, background.chat, reward, tuning, result),
        warm_start=background.warm_start,
        judge=config.labeler.public_name,
        reward=reward,
        labels=reward and describe_labels(reward.sources),
        advice=reward and describe_curve(reward),
        learning_curve=reward and learning_curve(reward.curve, reward.chance),
        ppo=tuning,
        curves=training_curves(training["batches"], config.ppo.target),
        checks=training["checks"],
    )
