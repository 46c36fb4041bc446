"""A run's results in plain words, for the terminal, the report and the app."""

import math
from collections.abc import Sequence

from preftune.results import Comparison, Cost, Estimate, Headline, Sources, Status, Validation, Version

SHOWN_CHARACTERS = 60


def describe_reward(result: Validation) -> str:
    low, high = result.accuracy_ci
    figures = (
        f"validation accuracy {result.accuracy:.0%} ({low:.0%} to {high:.0%}), chance {result.chance:.0%}"
    )
    if result.beats_chance:
        return f"Reward model: {figures}"
    return f"the reward model is no better than chance: {figures}. It needs more or steadier labels."


def describe_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"


def describe_seconds(seconds: float) -> str:
    minutes = round(seconds / 60)
    return (
        f"{minutes / 60:.1f} h"
        if minutes > 90
        else f"{minutes} min"
        if seconds > 90
        else f"{math.ceil(seconds)} s"
    )


def describe_estimate(estimate: Estimate) -> list[str]:
    if not (costs := estimate.stages.values()):
        return ["Nothing is left to run."]
    whole = Cost(
        seconds=estimate.seconds, memory=max(c.memory for c in costs), disk=sum(c.disk for c in costs)
    )
    rows = [("", "time", "memory", "disk")] + [
        (name, describe_seconds(cost.seconds), describe_bytes(cost.memory), describe_bytes(cost.disk))
        for name, cost in (estimate.stages | {"in all": whole}).items()
    ]
    rows.append(
        (f"this {estimate.device}", "", describe_bytes(estimate.memory), describe_bytes(estimate.disk))
    )
    lines = ["{:<10}{:>9}{:>11}{:>11}".format(*row) for row in rows]
    lines += [f"Your time for {estimate.answers} answers is not counted."] * bool(estimate.answers)
    return lines + ["The disk has too little room."] * (whole.disk > estimate.disk)


def describe_labels(sources: Sources) -> str:
    parts = [f"{count} picks imported from {file}" for file, count in sources.imported.items()]
    if sources.own and sources.model:
        parts.insert(0, f"{sources.own} picks model-labelled by {sources.model}")
    elif sources.own:
        parts.insert(
            0, f"{sources.own} picks by {sources.people} {'people' if sources.people > 1 else 'person'}"
        )
    others = {
        "of the winners written by the labeler": sources.written,
        'answers of "all bad"': sources.all_bad,
        "example replies": sources.examples,
    }
    extras = ", ".join(f"{count} {name}" for name, count in others.items() if count)
    return ", and ".join(parts) + f" (with {extras})" * bool(extras)


def more_labels_help(result: Validation) -> bool:
    """A falling loss alone can come from a surer model that is right no more often."""
    (_, before), (_, after) = result.curve[-2:]
    return result.is_still_learning and round(after, 2) > round(before, 2)


def describe_comparison(first: str, second: str, result: Comparison) -> str:
    low, high = result.win_rate_ci
    finding = (
        f"{first} is better"
        if low > 0.5
        else f"{second} is better"
        if high < 0.5
        else "neither is clearly better"
    )
    return (
        f"{first} wins {result.win_rate:.0%} ({low:.0%} to {high:.0%}) against {second}, "
        f"in {result.judged} comparisons by {result.judge}{_both_bad(result)}: {finding}"
    )


def describe_curve(result: Validation) -> str:
    (half, before), (whole, after) = result.curve[-2:]
    step = f"from {half} to {whole} picks, validation accuracy went from {before:.0%} to {after:.0%}"
    if more_labels_help(result):
        return f"More labels should help: {step}, and the loss clearly fell"
    return f"It is not clear that more labels would help: {step}"


def describe_eval(result: Headline) -> str:
    low, high = result.win_rate_ci
    if result.is_unchanged:
        return "tuning went wrong and was undone, so the model is the untuned one"
    if low > 0.5:
        return f"The tuned model {_wins(result)}"
    if high < 0.5:
        return f"the tuned model is worse than the untuned one: it {_wins(result)}"
    return f"the tuned model is not clearly better than the untuned one: it {_wins(result)}"


def describe_change(key: str, before: object, after: object) -> str:
    shown = [
        text if len(text) <= SHOWN_CHARACTERS else f"...{text[-SHOWN_CHARACTERS:]}"
        for text in map(repr, (before, after))
    ]
    return f"{key}: {shown[0]} -> {shown[1]}"


def describe_other_instructions(count: int, is_mixed: bool) -> str:
    made = f"{count} stored picks were made under another instruction"
    if is_mixed:
        return f"{made}, and are in use (labels.mix_instructions)"
    return f"{made}, and are left out. If it meant the same, add --set labels.mix_instructions=true"


def describe_status(status: Status) -> list[str]:
    stages = [
        f"{stage:<8}{state}" + (f": {status.reasons[stage]}" if stage in status.reasons else "")
        for stage, state in status.stages.items()
    ]
    kind = "by people" if status.labeler == "human" else f"model-labelled by a {status.labeler}"
    if imported := status.labels_imported:
        kind = "all imported" if imported == status.labels else f"{imported} imported and the rest {kind}"
    phase = f"Halted by {status.halted}" if status.halted else f"Phase: {status.phase.name}"
    if status.phase.name == "failed":
        phase += f" ({status.phase.reason})"
    lines = ["", phase, f"Labels: {status.labels} of {status.labels_total}, {kind}"]
    if status.other_instructions:
        lines.append(describe_other_instructions(status.other_instructions, status.mixes_instructions))
    if status.rounds > 1:
        lines.append(f"Rounds: {status.rounds_done} of {status.rounds} done")
    if status.version:
        lines.append(f"The model in policy/ is version {status.version}")
    lines += status.problems
    if status.reward:
        lines.append(describe_reward(status.reward))
    if status.eval:
        lines.append(describe_eval(status.eval))
    lines.append(f"Next: {status.next}" if status.next else "All done.")
    return stages + [line[:1].upper() + line[1:] for line in lines]


def describe_versions(versions: Sequence[Version]) -> list[str]:
    """Each with the settings in which it differs from the one before."""
    lines = []
    for before, version in zip([*versions[:1], *versions], versions, strict=False):
        facts = [
            version.made[:16].replace("T", " "),
            f"{version.tuning.episodes} episodes",
            f"{version.labels} picks",
            _wins(version.eval) if version.eval else "not evaluated",
            f"{version.size / 1e6:.1f} MB",
        ]
        lines.append(f"{'*' if version.is_current else ' '} {version.number}  {', '.join(facts)}")
        changed = [key for key, value in version.settings.items() if before.settings.get(key, value) != value]
        lines += [
            f"     {describe_change(key, before.settings[key], version.settings[key])}" for key in changed
        ]
        lines += [f"     {problem}" for problem in version.tuning.problems]
    return lines or ["There is no tuned model yet."]


def _wins(result: Headline) -> str:
    if result.is_unchanged:
        return "the same as the untuned model"
    (low, high), picks = result.win_rate_ci, " of picks among four" * result.best_of_four
    share = f"{result.win_rate:.0%}{picks} ({low:.0%} to {high:.0%})"
    return f"wins {share} at a KL of {result.kl:.1f} nats{_both_bad(result)}"


def _both_bad(result: Comparison) -> str:
    return f", with both replies bad in {result.all_bad} of {result.judged}" * bool(result.all_bad)
