"""A run's results in plain words, for the terminal, the report and the app."""

from typing import Any


def describe_reward(result: dict[str, Any]) -> str:
    low, high = result["accuracy_ci"]
    accuracy = f"{result['accuracy']:.0%} ({low:.0%} to {high:.0%})"
    figures = f"validation accuracy {accuracy}, chance {result['chance']:.0%}"
    if result["beats_chance"]:
        return f"Reward model: {figures}"
    return f"the reward model is no better than chance: {figures}. It needs more or steadier labels."


def describe_labels(sources: dict[str, Any]) -> str:
    """Who or what made the picks. People are counted, not named."""
    parts = [f"{count} picks imported from {file}" for file, count in sources["imported"].items()]
    if (own := sources["own"]) and sources["model"]:
        parts.insert(0, f"{own} picks model-labelled by {sources['model']}")
    elif own:
        parts.insert(
            0, f"{own} picks by {sources['people']} {'people' if sources['people'] > 1 else 'person'}"
        )
    return ", and ".join(parts)


def describe_curve(result: dict[str, Any]) -> str:
    (half, before), (whole, after) = result["curve"][-2:]
    step = f"from {half} to {whole} picks, validation accuracy went from {before:.0%} to {after:.0%}"
    if result["is_still_learning"]:
        return f"More labels should help: {step}, and the loss clearly fell"
    return f"It is not clear that more labels would help: {step}, and the loss did not clearly fall"


def describe_eval(result: dict[str, Any]) -> str:
    low, high = result["win_rate_ci"]
    figures = f"wins {result['win_rate']:.0%} ({low:.0%} to {high:.0%}) at a KL of {result['kl']:.1f} nats"
    if low > 0.5:
        return f"The tuned model {figures}"
    return f"the tuned model is not clearly better than the untuned one: it {figures}"


def describe_status(status: dict[str, Any]) -> list[str]:
    stages = [f"{stage:<8}{state}" for stage, state in status["stages"].items()]
    kind = "by people" if status["labeler"] == "human" else f"model-labelled by a {status['labeler']}"
    if imported := status["labels_imported"]:
        kind = "all imported" if imported == status["labels"] else f"{imported} imported and the rest {kind}"
    lines = ["", f"Labels: {status['labels']} of {status['labels_total']}, {kind}"]
    if status["rounds"] > 1:
        lines.append(f"Rounds: {status['rounds_done']} of {status['rounds']} done")
    lines += status["problems"]
    if status["reward"]:
        lines.append(describe_reward(status["reward"]))
    if status["eval"]:
        lines.append(describe_eval(status["eval"]))
    if status["halted"]:
        lines.append(f"Halted by {status['halted']}")
    lines.append(f"Next: {status['next']}" if status["next"] else "All done.")
    return stages + [line[:1].upper() + line[1:] for line in lines]
