"""What only a later stage needs should fail now, not after hours of labeling or training."""

import math
from collections.abc import Container

from preftune.compute.device import placement
from preftune.errors import PreftuneError
from preftune.lm.framing import Framer
from preftune.reward.classifier import load_scorer
from preftune.reward.encoder import check_encoder
from preftune.reward.lessons import informative
from preftune.reward.validation import subject
from preftune.run.opening import Run
from preftune.run.plan import Plan
from preftune.runner.estimate.costs import require_fit
from preftune.tuning.metrics import require_trackers


def check_ahead(run: Run, due: Container[str]) -> None:
    config, device = run.config, placement(run.config).device
    if "ppo" in due:
        require_trackers(config.ppo.trackers)
        if not config.reward.is_learned:
            load_scorer(config.reward, device, run.functions.get(config.reward.function))
    if "reward" in due:
        _require_two_subjects(Plan(run))
        if config.reward.uses_encoder:
            check_encoder(config.reward.encoder)
    require_fit(Plan(run))


def _require_two_subjects(plan: Plan) -> None:
    """One to learn from, and one to validate on."""
    config, split = plan.config, plan.run.prompts
    questions = math.ceil(
        plan.missing_labels() / (config.labels.overlap if config.labels.overlap_share else 1)
    )
    if len(subjects := set(split.train[:questions])) < 2:
        subjects |= set(map(subject, informative(Framer(config, split).picks(plan.imported, plan.own_picks))))
    if len(subjects) < 2:
        remedy = "add prompts" if len(split.train) < 2 else "raise labels.total"
        raise PreftuneError(
            f"a reward model needs picks on 2 prompts, and would get {len(subjects)}: {remedy}"
        )
