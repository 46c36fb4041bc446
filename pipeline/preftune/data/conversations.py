"""Prompts that are conversations. Every prompt is one string, so several turns are packed into one."""

import json
import re
from collections.abc import Sequence
from typing import Any

Messages = list[dict[str, str]]
MARK = "\x1e"  # ASCII's record separator, which opens a JSON text in RFC 7464
ASSISTANT_TURN = "\n\nAssistant:"
SPEAKERS = {"user": "Human", "assistant": "Assistant"}
_TURN = re.compile(r"\n\n(Human|Assistant):")


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in value
    )


def pack(messages: Sequence[dict[str, str]]) -> str:
    """A lone message from the user is just its text."""
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in messages]
    if len(turns) == 1 and turns[0]["role"] == "user":
        return turns[0]["content"]
    return MARK + json.dumps(turns, ensure_ascii=False) if turns else ""


def unpack(prompt: str) -> Messages | None:
    """None for plain text."""
    try:
        messages = json.loads(prompt[1:]) if prompt.startswith(MARK) else None
    except (ValueError, RecursionError):
        return None
    return messages if messages and is_messages(messages) else None


def is_transcript(text: str) -> bool:
    """As hh-rlhf writes them."""
    return text.startswith("\n\nHuman:") and ASSISTANT_TURN in text


def as_messages(prompt: str) -> Messages:
    """What a chat template gets."""
    if is_transcript(prompt) and prompt.endswith(ASSISTANT_TURN):
        _, *parts = _TURN.split(prompt.removesuffix(ASSISTANT_TURN))
        return [
            {"role": "user" if speaker == "Human" else "assistant", "content": text.strip()}
            for speaker, text in zip(parts[::2], parts[1::2], strict=True)
        ]
    return unpack(prompt) or [{"role": "user", "content": prompt}]


def as_text(prompt: str) -> str:
    """What a person, or a model with no chat template, reads."""
    if not (messages := unpack(prompt)):
        return prompt
    turns = (f"{SPEAKERS.get(turn['role'], turn['role'].title())}: {turn['content']}" for turn in messages)
    return "\n\n".join(turns) + ASSISTANT_TURN
