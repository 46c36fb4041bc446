"""What the app is told about the run that it serves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from preftune.labels.desk import Desk


class Attempt(NamedTuple):
    """One model's reply in the playground."""

    text: str
    reward: float | None


@dataclass(frozen=True)
class Project:
    name: str
    instruction: str
    desk: Desk
    logins: dict[str, str]  # empty when anyone who reaches the app may label
    status: Callable[[], str]
    curves: Callable[[], str | None]  # an image's data address
    try_prompt: Callable[[str], tuple[Attempt, Attempt | None]]  # ρ, and π once there is one
    system: str = ""  # the model's system prompt
    activity: Callable[[], str] = lambda: ""  # why there is no question just now
