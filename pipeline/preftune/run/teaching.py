"""The replies that a warm start imitates, and when it is made again while answers come in.

Each new answer must not undo the work before it. So a warm start stands until the answers reach the
next milestone, a file brings more replies, or too many of its own are withdrawn.
"""

from collections.abc import Sequence
from typing import NamedTuple

from preftune.config import Config
from preftune.digest import digest
from preftune.labels.store import Example, Pick
from preftune.run.rounds import schedule, withdrawals
from preftune.run.state import WarmRecord


class Teaching(NamedTuple):
    imported: list[Example]
    own: list[Example]
    milestone: int  # the last that the answers have reached

    @property
    def keys(self) -> list[str]:
        return sorted(example.key for example in self.imported + self.own)

    def is_met_by(self, record: WarmRecord) -> bool:
        has_the_files = {example.key for example in self.imported} <= set(record.taught.split())
        return (
            record.milestone >= self.milestone and has_the_files and not withdrawals(record.taught, self.keys)
        )


def name_of(keys: list[str]) -> str | None:
    return digest(sorted(keys)) if keys else None


def milestones(config: Config) -> list[int]:
    """The last is where PPO begins. From then on, ρ must hold still."""
    last = schedule(config)[0].labels
    return [count for count in [config.warm_start.after] if 0 < count < last] + [last]


def to_imitate(picks: Sequence[Pick], config: Config) -> list[Example]:
    """A reply that was cut off would teach the model to stop in mid-sentence."""
    return [
        Example(pick.prompt, pick.candidates[pick.best])
        for pick in picks
        if pick.written or (config.warm_start.picks and pick.best not in pick.cut)
    ]
