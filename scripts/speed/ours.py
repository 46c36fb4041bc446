"""preftune's side of each job, through the code that its stages call."""

from typing import Any

from goal import CLASSIFIER, Goal
from work import TEMPERATURE, Clock, Job, serve

from preftune.compute.device import placement
from preftune.compute.seeding import seeded
from preftune.config import Config
from preftune.labels.store import Pick
from preftune.lm.model import LanguageModel
from preftune.lm.sampling import Sampler
from preftune.reward.model import RewardModel
from preftune.reward.normalising import normalise, reference_samples
from preftune.reward.training import train_on
from preftune.run.recipes import build_config
from preftune.tuning.tuner import Tuner


def configure(job: Job, settings: dict[str, Any]) -> Config:
    common = {"model": job.model, "sampling.max_tokens": job.reply_tokens, "reward.encoder": ""}
    return build_config(common | settings | job.options)


def load(config: Config, trainable: bool) -> LanguageModel:
    model = LanguageModel.load(config.model, placement(config), TEMPERATURE, trainable=trainable)
    model.end_tokens = []  # every reply runs to its full length, as the peers' do
    return model


def ppo(job: Job) -> dict[str, Any]:
    config = configure(
        job, {"ppo.batch": job.batch, "ppo.epochs": 4, "ppo.lr": 1e-6, "ppo.samples_per_prompt": 1}
    )
    reward = RewardModel.untrained(job.model, config.reward, placement(config), seeded(0), trainable=False)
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


def learn(job: Job) -> dict[str, Any]:
    config, goal = configure(job, {"reward.kind": "classifier", "reward.classifier": CLASSIFIER}), Goal(job)
    policy = load(config, True)
    goal.start()
    samples = reference_samples(Sampler(policy, config.sampling), goal.prompts, config.reward.norm_samples, 0)
    tuner = Tuner(policy, normalise(lambda _, replies: goal.score(replies), samples), goal.prompts, config)
    while not tuner.is_finished:
        tuner.iterate()
        if goal.is_settled(tuner.episodes, tuner.trunk_weights):
            break
    return goal.result


if __name__ == "__main__":
    serve(ppo, sample, reward, learn)
