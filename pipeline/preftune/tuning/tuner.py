"""PPO on a language model: R(x, y) = r(x, y) - β·log(π(y|x) / ρ(y|x)), after Ziegler et al. 2019.

Departures from the paper:
- A prompt gets several replies, and each one's advantages are centred on its siblings'.
- The embedding tables and the output layer stay frozen.
- Unless `kl_control` is the paper's, β also answers the latest KL at once, and weights past the target
  take a shorter step and are drawn back towards ρ. β alone acts too late in a short run.
- A reply stops at its cut, so the tokens after it are never drawn and pay no KL.
- Whitened rewards are only scaled: keeping their mean would add a reward for each token.
- Gradients are clipped, and n-grams that repeat within a reply or across replies can be penalised.
- With no rule for cutting, a reply that reaches the token limit never scores above a whole sibling.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from preftune.compute import ranks
from preftune.compute.memory import explaining_training_memory, fit_for_training
from preftune.compute.optimizer import MasterAdam
from preftune.compute.seeding import prompts_at, seeded
from preftune.config import Config
from preftune.labels.scorers import Scorer
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group, groups_a_pass, reply_states
from preftune.lm.sampling import Reply, Sampler
from preftune.ppo.advantages import gae, subtract_siblings
from preftune.ppo.kl import KLController, penalised_rewards
from preftune.ppo.masked import rescale, whiten
from preftune.ppo.update import Experience, Prediction, UpdateSettings, microbatches, update
from preftune.report.text_stats import text_stats
from preftune.tuning import scoring
from preftune.tuning.guard import Guard

CUT_OFF_MARGIN = 1.0  # in standard deviations of the reward


class Rollout(NamedTuple):
    """Prompts of like size are neighbours, so that microbatches need little padding."""

    groups: list[Group]
    texts: list[str]
    scores: Tensor  # [P, K]
    complete_share: float


class Tuner:
    """Between iterations, `state_dict` holds all that is needed to go on exactly."""

    def __init__(
        self,
        policy: LanguageModel,
        reward: Scorer,
        prompts: Sequence[str],
        config: Config,
    ) -> None:
        """`policy` is a trainable copy of ρ, and `reward` is normalised."""
        self.policy, self.reference = policy, policy.frozen_copy()
        self.reward, self.prompts, self.seed, self.settings = reward, prompts, config.seed, config.ppo
        self.sampler = Sampler(policy, config.sampling)
        ppo, self.lr = config.ppo, config.lora.lr if policy.base else config.ppo.lr
        self.critic = critic = policy.trainable_copy() if ppo.critic == "separate" else None
        self.microbatch_tokens = fit_for_training(policy.trunk, config.memory)
        if critic:
            fit_for_training(critic.trunk, config.memory)
        self.value_head = nn.Linear(policy.head.weight.shape[1], 1, device=policy.trunk.device)
        head_weights = [nn.init.zeros_(weight) for weight in self.value_head.parameters()]
        trained = [(m.trunk, *item) for m in (policy, critic) if m for item in m.exact_weights.items()]
        self.optimizer = MasterAdam(
            [trunk.get_parameter(name) for trunk, name, _ in trained] + head_weights,
            [exact for _, _, exact in trained] + head_weights,
            lr=self.lr,
            max_grad_norm=ppo.max_grad_norm,
            eps=ppo.adam_eps,
        )
        self.kl = KLController(ppo.beta, ppo.target, ppo.kl_gain, is_fast=ppo.kl_control == "fast")
        self.untuned = [
            exact.clone() if policy.base else self.reference.trunk.get_parameter(name)
            for name, exact in policy.exact_weights.items()
        ]
        self.guard = Guard(self.optimizer, self.untuned, max(ppo.kl_limit, 2 * (ppo.target or 0)))
        self.iteration, self.end, self.budget = 0, ppo.iterations, ppo.iterations
        self.history: list[dict[str, float]] = []
        self.recent: list[str] = []  # the latest replies
        self._kept: Prediction | None = None

    @property
    def episodes(self) -> int:
        return self.iteration * self.settings.batch

    @property
    def is_finished(self) -> bool:
        return self.iteration >= self.end or self.guard.health.has_collapsed

    def begin_round(self, end: int, budget: int) -> None:
        """Train up to iteration `end`, with a learning rate that would reach 0 at `budget`."""
        self.end, self.budget = end, budget

    def end_round(self) -> None:
        """A round that went wrong is spent, and leaves the last healthy weights."""
        if self.guard.health.symptom:
            self.kl.error = 0
        self.guard.settle()
        self.iteration = self.end

    def iterate(self) -> dict[str, float]:
        """Sample a batch, score it, and update the policy. Returns the batch's metrics."""
        ppo, iteration = self.settings, self.iteration
        generator = seeded(self.seed, "ppo", iteration)
        rollout = self.roll_out(generator)
        rows = groups_a_pass(rollout.groups, self.microbatch_tokens, share=self.policy.share_prompts)
        with explaining_training_memory(self.microbatch_tokens):
            experience, kl, beta = self.assess(rollout, rows)
            self.optimizer.lr = self.lr * (1 - iteration / self.budget) * self.kl.pace
            stats = update(
                lambda rows: self._predict_again(rollout.groups, rows),
                experience,
                self.optimizer,
                UpdateSettings(ppo.epochs, ppo.minibatches, rows, ppo.clip, ppo.value_clip, ppo.value_weight),
                generator,
            )
        if self.kl.retreat:
            self.optimizer.move_towards(self.untuned, self.kl.retreat)
        self.guard.health.observe(rollout.texts, kl)
        self.guard.episodes += ppo.batch
        self.iteration += 1
        metrics = {
            "episodes": self.episodes,
            "reward": float(rollout.scores.mean()),
            "kl": kl,
            "beta": beta,
            "entropy": -float(experience.logprobs.sum()) / ppo.batch,
            "complete": rollout.complete_share,
            **text_stats(rollout.texts)._asdict(),
            **stats._asdict(),
        }
        self.history.append(metrics)
        return metrics

    def roll_out(self, generator: torch.Generator) -> Rollout:
        count = self.settings.batch // self.settings.samples_per_prompt
        prompts = prompts_at(self.prompts, self.iteration * count, count, (self.seed, "ppo"))
        replies = self.sampler.draw(prompts, self.settings.samples_per_prompt, generator)
        groups = self.sampler.groups(prompts, replies)
        order = sorted(range(count), key=lambda index: groups[index].size)
        flat = [reply for group in replies for reply in group]
        return Rollout(
            [groups[index] for index in order],
            [reply.text for reply in flat],
            self._score(prompts, replies)[order],
            sum(reply.complete for reply in flat) / len(flat),
        )

    @torch.no_grad()
    def assess(self, rollout: Rollout, microbatch_rows: int) -> tuple[Experience, float, float]:
        """The rollout's advantages and returns, its mean KL from ρ, and the β that it paid."""
        ppo, groups = self.settings, rollout.groups

        def measure(share: Tensor) -> list[Tensor]:
            # Backwards, so that the last pass is the update's first, and can be kept for it.
            chunks = microbatches(share, microbatch_rows)
            keep = chunks[0] if ppo.minibatches == 1 else None
            return [self._measure(groups, rows, rows is keep) for rows in reversed(chunks)][::-1]

        measured = torch.cat(ranks.spread(measure, torch.arange(len(groups))), dim=1)
        logprobs, values, reference = measured.to(self.policy.trunk.device)
        lengths = torch.tensor([[len(reply) for reply in group.replies] for group in groups])
        mask = (torch.arange(logprobs.shape[-1]) < lengths[..., None]).to(logprobs.device)

        log_ratios = logprobs - reference
        kl = ranks.gathered(float(log_ratios.sum()) / lengths.numel())[0]
        beta = self.kl.observe(kl)
        rewards = penalised_rewards(rollout.scores.to(mask.device), log_ratios, mask, beta)
        if ppo.whiten_rewards:
            rewards = rescale(rewards, mask)
        advantages, returns = gae(rewards, values, mask, gamma=ppo.gamma, lam=ppo.lam)
        advantages = whiten(subtract_siblings(advantages, mask), mask)
        return Experience(logprobs, values, advantages, returns, mask), kl, beta

    def trunk_weights(self) -> dict[str, Tensor]:
        """The policy's trained weights, by name."""
        return dict(
            zip(self.policy.exact_weights, self.optimizer.masters, strict=False)
        )  # the critic's follow

    def state_dict(self) -> dict[str, Any]:
        return self.notes() | {"optimizer": self.optimizer.state_dict(), "guard": self.guard.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._load_notes(state)

    def notes(self) -> dict[str, Any]:
        """The state without its tensors, as JSON can hold it."""
        guard = self.guard.state_dict() | {"healthy": None, "approved": None}
        course = {"iteration": self.iteration, "history": self.history, "recent": self.recent}
        return {"kl": asdict(self.kl), "guard": guard} | course

    def go_on_from(self, weights: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """With `trunk_weights` and `notes` alone, so Adam and the value head start afresh."""
        self.optimizer.move_towards([weights[name] for name in self.policy.exact_weights], 1)
        self._load_notes(notes)
        self.guard.trust()

    def _load_notes(self, notes: dict[str, Any]) -> None:
        self.guard.load_state_dict(notes["guard"])
        self.kl, self.iteration = KLController(**notes["kl"]), notes["iteration"]
        self.history, self.recent = notes["history"], notes.get("recent", [])

    def _score(self, prompts: list[str], replies: list[list[Reply]]) -> Tensor:
        ppo, flat = self.settings, [reply for group in replies for reply in group]
        scores = scoring.rewards(self.reward, prompts, replies, ppo.incomplete_score)
        scores -= scoring.penalties(flat, self.recent, ppo).view_as(scores)
        if ppo.sameness_penalty:
            self.recent = [*self.recent, *(reply.text for reply in flat)][-scoring.REMEMBERED :]
        if self.sampler.settings.cut_at:
            return scores
        # Plain text has no end of its own. A push to end it would only teach the model to stop at once.
        margin = CUT_OFF_MARGIN if self.policy.tokenizer.chat_template else 0
        complete = torch.tensor([reply.complete for reply in flat]).view_as(scores)
        return scoring.demote_incomplete(scores, complete, margin)

    def _measure(self, groups: list[Group], rows: Tensor, keep: bool) -> Tensor:
        """π's log-probabilities, the values, and ρ's log-probabilities."""
        chosen = [groups[row] for row in rows.tolist()]
        reference = self._by_prompt(self.reference.logprobs(chosen).logprobs)
        with torch.set_grad_enabled(keep):
            prediction = self._predict(chosen)
        self._kept = prediction if keep else None
        return torch.stack([prediction.logprobs, prediction.values, reference]).detach()

    def _predict_again(self, groups: list[Group], rows: Tensor) -> Prediction:
        kept, self._kept = self._kept, None
        return kept or self._predict([groups[row] for row in rows.tolist()])

    def _predict(self, groups: list[Group]) -> Prediction:
        logprobs, states, _ = self.policy.logprobs(groups)
        if self.critic:
            states = reply_states(self.critic.trunk, groups, share=self.critic.share_prompts).states[:, :-1]
        values = self.value_head(states.float())[..., 0]
        return Prediction(self._by_prompt(logprobs), self._by_prompt(values))

    def _by_prompt(self, per_token: Tensor) -> Tensor:
        """[N, longest reply] to [P, K, T]."""
        padded = pad(per_token, (0, self.sampler.settings.max_tokens - per_token.shape[1]))
        return padded.unflatten(0, (-1, self.settings.samples_per_prompt))
