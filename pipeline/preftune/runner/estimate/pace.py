"""Times one small batch through the run's own models, and scales that to any amount of work."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from preftune.compute.device import placement
from preftune.compute.memory import microbatch_tokens
from preftune.compute.seeding import prompts_at, seeded
from preftune.config import CANDIDATES, Config
from preftune.labels.scorers import Scorer, score_groups
from preftune.lm.base import Source
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group, groups_a_pass, reply_states, shared_opening
from preftune.lm.sampling import Sampler
from preftune.reward.classifier import load_scorer
from preftune.reward.model import RewardModel

MOST_PROMPTS = 8
REDRAW_COST = 2  # in first draws: the batches are small, and the prompts are the hard ones
SHORT_SECONDS = 3  # a quicker call is timed again, since a first one also warms up
BACKWARD, LORA_BACKWARD = 2.0, 1.3  # in forward passes through the trunk


class Pace:
    """In seconds. A function, as labeler or reward, is never called, and counts as instant."""

    def __init__(self, config: Config, source: Source, prompts: Sequence[str]) -> None:
        self.config, ppo, where = config, config.ppo, placement(config)
        model, self.load = _timed(lambda: LanguageModel.of(config, source, trainable=True), once=True)
        self.sampler, few = (
            Sampler(model, config.sampling),
            min(MOST_PROMPTS, math.ceil(ppo.batch / CANDIDATES)),
        )
        groups, drawing = _timed(lambda: self._draw(prompts, few))
        if drawing < SHORT_SECONDS:  # a quick model can afford surer figures
            groups = self._draw(prompts, 3 * few)

        opening = shared_opening([group.prompt for group in groups]) * (1 - 1 / len(groups))
        self.longest_prompt = max(len(group.prompt) for group in groups)
        self.prompt_tokens = fmean(len(group.prompt) for group in groups) - opening
        self.reply_tokens = fmean(len(reply) for group in groups for reply in group.replies)
        self.steps = fmean(max(map(len, group.replies)) for group in groups)  # siblings end together
        tokens = microbatch_tokens(model.trunk.config, where.device, config.memory.microbatch_tokens)
        self.groups_a_pass = groups_a_pass(groups, tokens, share=model.share_prompts)
        with torch.no_grad():
            read, reading = _timed(lambda: reply_states(model.trunk, groups, share=model.share_prompts))
            states, chosen = read.states[:, :-1][read.mask], read.tokens[read.mask]
            self.logit = _timed(lambda: model.head.logprobs(states, chosen))[1] / len(chosen)
        self.token = reading / len(groups) / (self.prompt_tokens + CANDIDATES * self.reply_tokens)
        self.waiting = max(0, drawing - self._arithmetic(few, CANDIDATES))  # for each batch

        self.judge_load = self.judging = self.reward_load = self.scoring = 0.0
        if config.labeler.kind == "classifier":
            self.judge_load, self.judging = self._scorer(lambda: load_scorer(config.labeler, where.device))
        if config.reward.is_learned:
            given = config.model, config.reward, where, seeded("pace"), False, config.chat, bool(model.base)
            self.reward_load, self.scoring = self._scorer(lambda: RewardModel.untrained(*given))
        elif config.reward.kind == "classifier":
            self.reward_load, self.scoring = self._scorer(lambda: load_scorer(config.reward, where.device))

    def drawing(self, prompts: float, count: int) -> float:
        batches = math.ceil(prompts / self.sampler.prompts_a_batch(self.longest_prompt, count))
        return batches * self.waiting + self._arithmetic(prompts, count)

    def drawing_complete(self, prompts: float, count: int) -> float:
        """With the rounds that replace replies which had no place to cut."""
        return self.drawing(prompts, count) * (1 + REDRAW_COST * (1 - self.shown) / self.shown)

    def reading(self, prompts: float, count: int) -> float:
        """The log-probabilities of `count` replies to each prompt."""
        return self._pass(prompts, count * self.reply_tokens)

    def learning(self, prompts: float, count: int) -> float:
        """The backward pass that follows `reading`."""
        backward = LORA_BACKWARD if self.config.lora.rank else BACKWARD
        return self._pass(prompts, count * self.reply_tokens, backward)

    def _arithmetic(self, prompts: float, count: int) -> float:
        return self._pass(prompts, count * (self.steps if count > 1 else self.reply_tokens))

    def _pass(self, prompts: float, reply_tokens: float, trunk_passes: float = 1) -> float:
        trunk = trunk_passes * (self.prompt_tokens + reply_tokens) * self.token
        return prompts * (trunk + reply_tokens * self.logit)

    def _draw(self, prompts: Sequence[str], count: int) -> list[Group]:
        self.prompts = prompts_at(prompts, 0, count, "pace")
        drawn = self.sampler.draw(self.prompts, CANDIDATES, seeded("pace"))
        self.replies = [[reply.text for reply in group] for group in drawn]
        self.shown = max(0.1, fmean(reply.is_shown for group in drawn for reply in group))
        return self.sampler.groups(self.prompts, drawn)

    def _scorer(self, load: Callable[[], Scorer]) -> tuple[float, float]:
        """To load it, and to score a reply."""
        scorer, loading = _timed(load, once=True)
        _, scoring = _timed(lambda: score_groups(scorer, self.prompts, self.replies))
        return loading, scoring / sum(map(len, self.replies))


def _timed[T](work: Callable[[], T], once: bool = False) -> tuple[T, float]:
    start, result = time.perf_counter(), work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    seconds = time.perf_counter() - start
    return (result, seconds) if once or seconds > SHORT_SECONDS else _timed(work, once=True)
