"""How a report opens: whether it worked, how sure that is, and the next step that the evidence asks for."""

from typing import NamedTuple

from preftune.config import Config
from preftune.report.summary import more_labels_help
from preftune.results import Evaluation, RewardResult, TuningResult

ENOUGH_COMPLETE = 0.9
ENOUGH_VARIETY = 0.8  # of the untuned model's
PROMISING = 0.55  # a win rate that more comparisons may well confirm
NEARLY_ALWAYS = 0.9


class Verdict(NamedTuple):
    outcome: str
    certainty: str
    next_step: str


def verdict(
    config: Config, is_chat: bool, reward: RewardResult | None, tuning: TuningResult, result: Evaluation
) -> Verdict:
    low, high = result.win_rate_ci
    wins = f"The tuned model won {result.win_rate:.0%} of its comparisons with the untuned one."
    if low > 0.5:
        outcome, doubt = "It worked.", "so the gain is very unlikely to be luck"
    elif high < 0.5:
        outcome, doubt = "It made the model worse.", "so the loss is very unlikely to be luck"
    else:
        outcome, doubt = "It is not clear that it worked.", "so the difference could be luck"
    return Verdict(
        f"{outcome} {wins}",
        f"From {result.judged} comparisons, the true share is likely between {low:.0%} and {high:.0%}. "
        f"No change would be 50%, {doubt}.",
        _fault(config, is_chat, result) or _next_step(config, reward, tuning, result),
    )


def _fault(config: Config, is_chat: bool, result: Evaluation) -> str | None:
    """Of the text, whatever its win rate."""
    tuned, untuned = result.policy, result.reference
    if is_chat and not config.sampling.cut_at and tuned.complete < ENOUGH_COMPLETE:
        return (
            f"Raise sampling.max_tokens: {1 - tuned.complete:.0%} of the replies were cut off at that limit."
        )
    if tuned.diversity < ENOUGH_VARIETY * untuned.diversity:
        variety = tuned.diversity / untuned.diversity
        return (
            f"Raise ppo.sameness_penalty: the replies have only {variety:.0%} of the untuned model's variety."
        )
    return None


def _next_step(config: Config, reward: RewardResult | None, tuning: TuningResult, result: Evaluation) -> str:
    by_people, (low, high) = config.labeler.kind == "human", result.win_rate_ci
    if low > 0.5:
        if reward and more_labels_help(reward) and result.win_rate < NEARLY_ALWAYS:
            return "Use it, or raise labels.total for a better one: the reward model was still improving."
        return "Read the samples, and use the model in policy/ if you agree with them."
    if reward and not reward.beats_chance:
        remedy = (
            "Raise labels.total, and write replies where none is good" if by_people else "Raise labels.total"
        )
        return f"{remedy}: the reward model could not predict the picks better than chance."
    if tuning.problems or high < 0.5:
        return "Lower ppo.kl_target, so that the model stays nearer to where it began: tuning led it astray."
    if result.win_rate >= PROMISING:
        return f"Raise {'eval.comparisons' if by_people else 'eval.prompts'}: there were too few to be sure."
    if config.ppo.target and result.kl < config.ppo.target / 2:
        return (
            f"Raise ppo.episodes: the model has moved only {result.kl:.1f} of its {config.ppo.target:g} nats."
        )
    if reward:
        return (
            "Raise labels.total and labels.rounds: the reward model does not fit the tuned model's replies."
        )
    return "Check that the reward asks for what the judge does: tuning on it did not move the judge."
