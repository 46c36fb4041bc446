"""policy/README.md: what the model is, what it was tuned on, and how it did."""

import json
from pathlib import Path, PurePath
from typing import Any

from jinja2 import StrictUndefined, Template

from preftune.report.summary import describe_eval, describe_labels, describe_reward
from preftune.run.folder import Run


def render_card(run: Run, tuning: dict[str, Any], result: dict[str, Any] | None = None) -> str:
    """Made to be published, so it names no labeler and no local folder."""
    config, is_local = run.config, PurePath(run.config.model).is_absolute()
    source = Path(__file__).with_name("model_card.md.j2").read_text(encoding="utf-8")
    reward = run.record("reward")["result"] if config.reward.is_learned else None
    return Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True).render(
        config=config,
        base=PurePath(config.model).name if is_local else config.model,
        base_on_hub=not is_local and json.dumps(config.model),
        chat=run.record("prompts")["chat"],
        warm_start=config.warm_start.epochs and run.record("warm_start")["result"],
        labels=reward and describe_labels(reward["sources"]),
        direct=None if reward else config.reward.public_name,
        reward=reward and describe_reward(reward),
        tuning=tuning,
        result=result,
        verdict=result and describe_eval(result),
        judge=config.labeler.public_name,
    )
