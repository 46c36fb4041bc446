"""preftune's side of each job, through the code that its stages call."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from goal import CLASSIFIER, Goal
from work import Clock, Job, serve

from preftune.compute.device import placement
from preftune.compute.seeding import seeded
from preftune.config import Config
from preftune.labels.store import Pick
from preftune.lm.base import Source
from preftune.lm.model import LanguageModel
from preftune.lm.sampling import Sampler
from preftune.results import Sources
from preftune.reward.lessons import informative
from preftune.reward.model import RewardModel
from preftune.reward.training import train_on
from preftune.run.recipes import build_config
from preftune.stages.reward import Job as RewardJob
from preftune.stages.reward import fit_reward
from preftune.tuning.tuner import Tuner


def configure(job: Job, settings: dict[str, Any]) -> Config:
    common = {"model": job.model, "sampling.max_tokens": job.reply_tokens, "reward.encoder": job.encoder}
    common |= {"lora.rank": job.lora, "precision": "bf16" if job.bf16 else "fp32", "seed": job.seed}
    return build_config(settings | common | job.options)


def load(config: Config, trainable: bool) -> LanguageModel:
    model = LanguageModel.of(config, trainable=trainable)
    model.end_tokens = []  # every reply runs to its full length, as the peers' do
    return model


def ppo(job: Job) -> dict[str, Any]:
    config = configure(
        job, {"ppo.batch": job.batch, "ppo.epochs": 4, "ppo.lr": 1e-6, "ppo.samples_per_prompt": 1}
    )
    reward = RewardModel.untrained(
        job.model, config.reward, placement(config), seeded(0), False, may_share=bool(job.lora)
    )
    tuner, clock = Tuner(load(config, True), reward, job.prompts(job.batch * job.steps), config), Clock(job)
    for _ in range(job.steps):
        clock.tick(tuner.iterate())
    return clock.result()


def sample(job: Job) -> dict[str, Any]:
    config, clock = configure(job, {}), Clock(job)
    sampler, prompts = Sampler(load(config, False), config.sampling), job.prompts(job.batch)
    for step in range(job.steps):
        clock.tick(sampler.draw(prompts, 4, seeded(step)))
    return clock.result()


def reward(job: Job) -> dict[str, Any]:
    config, clock = configure(job, {"reward.kind": "full", "reward.batch": job.batch}), Clock(job)
    model = RewardModel.untrained(job.model, config.reward, placement(config), seeded(0))
    picks = [Pick(prompt, candidates, 0) for prompt, candidates in job.questions()]
    train_on(model, picks, config.reward, seeded(0), clock.tick)
    return clock.result()


def race(job: Job) -> dict[str, Any]:
    """The reward stage and PPO. The guard's checks and the export are left out, as the peers have none."""
    config, goal = configure(job, {}), Goal(job)
    picks = informative([Pick(*question) for question in goal.picks()])
    goal.start()
    with TemporaryDirectory() as scratch:
        start, folder = Source(job.model), Path(scratch, "reward")
        sources = Sources(imported={}, own=len(picks), people=0, model=CLASSIFIER)
        fit_reward(
            RewardJob(config, start, start, goal.prompts, picks, [], []),
            sources,
            folder,
            folder,
            lambda: None,
        )
        tuner = Tuner(load(config, True), RewardModel.load(folder, placement(config)), goal.prompts, config)
    while not tuner.is_finished and not goal.is_settled(tuner.episodes, tuner.trunk_weights):
        tuner.iterate()
    return goal.result


if __name__ == "__main__":
    serve(ppo, sample, reward, race)
