"""report.html: one file that needs no network."""

from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from preftune.data.files import read_json
from preftune.report.plots import learning_curve, training_curves
from preftune.report.summary import describe_curve, describe_labels
from preftune.run.folder import Run


def render_report(run: Run, result: dict[str, Any]) -> str:
    config = run.config
    source = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    training = read_json(run.folder / "policy" / "training.json")
    reward = run.record("reward")["result"] if config.reward.is_learned else None
    return Template(source, autoescape=True, undefined=StrictUndefined).render(
        name=run.folder.resolve().name,
        config=config,
        result=result,
        judge=config.labeler.public_name,
        reward=reward,
        labels=reward and describe_labels(reward["sources"]),
        advice=reward and describe_curve(reward),
        learning_curve=reward and learning_curve(reward["curve"], reward["chance"]),
        ppo=run.record("ppo")["result"],
        curves=training_curves(training["batches"], config.ppo.target),
        checks=training["checks"],
    )
