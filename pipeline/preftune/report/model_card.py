"""policy/README.md: what the model is, what it was tuned on, and how it did."""

import json
from pathlib import Path, PurePath

from jinja2 import StrictUndefined, Template

from preftune.config import Config
from preftune.report.summary import describe_eval, describe_labels, describe_reward
from preftune.results import Background, Headline, TuningResult


def render_card(config: Config, background: Background, tuning: TuningResult, result: Headline | None) -> str:
    """Made to be published, so it names no labeler and no local folder."""
    reward, is_local = background.reward, PurePath(config.model).is_absolute()
    source = Path(__file__).with_name("model_card.md.j2").read_text("utf-8")
    return Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True).render(
        config=config,
        base=PurePath(config.model).name if is_local else config.model,
        base_on_hub=not is_local and json.dumps(config.model),
        chat=background.chat,
        warm_start=background.warm_start,
        labels=reward and describe_labels(reward.sources),
        direct=None if reward else config.reward.public_name,
        reward=reward and describe_reward(reward),
        tuning=tuning,
        result=result,
        verdict=result and describe_eval(result),
        judge=config.labeler.public_name,
    )
