"""What every contender shares: the description of a job, its inputs, and the clock."""

import itertools
import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

RECIPES = Path(__file__).parents[2] / "configs" / "preftune_recipes"  # the peers do not import preftune
OPENINGS = (RECIPES / "story-openings.txt").read_text("utf-8").splitlines()
TEMPERATURE = 0.7
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Job:
    kind: str  # names a function in the contender's file
    model: str
    bf16: bool
    started_at: float
    encoder: str = ""
    lora: int = 0  # the rank
    seed: int = 0
    batch: int = 16
    prompt_tokens: int = 64
    reply_tokens: int = 24
    mixed_lengths: bool = False
    steps: int = 3  # the first warms up, and counts as start-up
    limit_seconds: float = 600  # of training, in the race
    options: dict[str, Any] = field(default_factory=dict)

    def tokenizer(self) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def texts(self, count: int, tokens: int, mixed_lengths: bool = False) -> list[str]:
        """Distinct texts of `tokens` tokens, or of a quarter of that and up."""
        tokenizer = self.tokenizer()
        stream = itertools.cycle(
            tokenizer(" ".join(OPENINGS), add_special_tokens=False, verbose=False).input_ids
        )
        lengths = [tokens - (index * 37 % (tokens * 3 // 4)) * mixed_lengths for index in range(count)]
        return [tokenizer.decode(list(itertools.islice(stream, length))) for length in lengths]

    def prompts(self, count: int) -> list[str]:
        return self.texts(count, self.prompt_tokens, self.mixed_lengths)

    def questions(self) -> list[tuple[str, list[str]]]:
        """Prompts with 4 candidates each, of which the first is the best."""
        prompts = self.prompts(self.batch * self.steps)
        replies = self.texts(4 * len(prompts), self.reply_tokens)
        return [(prompt, replies[4 * index : 4 * index + 4]) for index, prompt in enumerate(prompts)]


class Clock:
    """`tick` after each step."""

    def __init__(self, job: Job) -> None:
        self.job, self.ticks = job, list[float]()

    def tick(self, *ignored: object) -> None:
        self.ticks.append(now())

    def result(self) -> dict[str, float]:
        steps = [later - earlier for earlier, later in itertools.pairwise(self.ticks)]
        seconds = sum(steps) / len(steps)
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        return {
            "seconds": seconds,
            "startup": self.ticks[0] - self.job.started_at - seconds,
            "peak_gib": (torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else host_peak) / 2**30,
        }


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.time()


def serve(*kinds: Callable[[Job], dict[str, Any]]) -> None:
    """Run the job in the first argument, and print its result as the last line."""
    job = Job(**json.loads(sys.argv[1]))
    result = {kind.__name__: kind for kind in kinds}[job.kind](job)
    print("\n" + json.dumps(result))
