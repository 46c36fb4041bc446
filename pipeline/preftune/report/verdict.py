"""How a report opens: whether it worked, how sure that is, and the next step that the evidence asks for."""

from preftune.config import Config
from preftune.report.summary import more_labels_help
from preftune.results import Evaluation, RewardResult, TuningResult, Verdict

ENOUGH_COMPLETE = 0.9
ENOUGH_VARIETY = 0.8  # of the untuned model's
PROMISING = 0.55  # a win rate that more comparisons may well confirm
NEARLY_ALWAYS = 0.9


def verdict(
    config: Config, is_chat: bool, reward: RewardResult | None, tuning: TuningResult, result: Evaluation
) -> Verdict:
    if result.is_unchanged:
        return Verdict(
            outcome="It did not work. Tuning went wrong and was undone, so the model is the untuned one.",
            certainty="There was nothing to compare.",
            next_step=_next_step(config, reward, tuning, result),
        )
    low, high = result.win_rate_ci
    if low > 0.5:
        outcome, doubt = "It worked.", "so the gain is very unlikely to be luck"
    elif high < 0.5:
        outcome, doubt = "It made the model worse.", "so the loss is very unlikely to be luck"
    else:
        outcome, doubt = "It is not clear that it worked.", "so the difference could be luck"
    facts = [f"The tuned model won {result.win_rate:.0%} of its comparisons with the untuned one."]
    if result.all_bad:
        facts.append(f"In {result.all_bad} of the {result.judged} both replies were bad, which is a tie.")
    if not tuning.episodes:
        facts.append("PPO went wrong and was undone, so it has learned from the warm start alone.")
    return Verdict(
        outcome=" ".join(["Neither model is good enough." if _is_mostly_bad(result) else outcome, *facts]),
        certainty=f"From {result.judged} comparisons, the true share is likely between {low:.0%} and "
        f"{high:.0%}. No change would be 50%, {doubt}.",
        next_step=_fault(config, is_chat, result) or _next_step(config, reward, tuning, result),
    )


def _is_mostly_bad(result: Evaluation) -> bool:
    return 2 * result.all_bad > result.judged


def _fault(config: Config, is_chat: bool, result: Evaluation) -> str | None:
    """Of the text, whatever its win rate."""
    tuned, untuned = result.policy, result.reference
    if is_chat and not config.sampling.cut_at and tuned.complete < ENOUGH_COMPLETE:
        return (
            f"Raise sampling.max_tokens: {1 - tuned.complete:.0%} of the replies were cut off at that limit."
        )
    if _is_mostly_bad(result):
        return "Raise labels.total and write replies where none is good, or start from a larger model."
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
