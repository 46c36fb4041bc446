"""Evaluate: π against ρ on held-out prompts, judged by the labeler and never by the reward model."""

from statistics import fmean
from typing import Any, NamedTuple

import torch

from preftune.compute.seeding import prompts_at, seeded
from preftune.console import say, warn
from preftune.data.conversations import as_text
from preftune.data.files import read_json, write_json, write_text
from preftune.errors import PreftuneError
from preftune.labels.desk import Task
from preftune.labels.scorers import score_groups, win_shares
from preftune.labels.store import Question
from preftune.lm.packing import batches_by_size
from preftune.lm.sampling import Reply, Sampler
from preftune.report.intervals import wilson_interval
from preftune.report.model_card import render_card
from preftune.report.page import render_report
from preftune.report.summaries import first_sentences, summary_stats
from preftune.report.summary import describe_eval
from preftune.report.text_stats import text_stats
from preftune.run.folder import Run
from preftune.run.plan import Plan
from preftune.runner import models
from preftune.runner.people import People
from preftune.stages.prompts import make_fitter
from preftune.stages.sample import TUNED, can_be_shown, first_questions
from preftune.stages.warm_start import warm_start

SAMPLE_PAIRS = 16
BATCH_TOKENS = 2048


class Side(NamedTuple):
    """One model's replies to each prompt."""

    first_draws: list[list[Reply]]
    texts: list[list[str]]  # as a user gets them: drawn again if they had no place to cut


def evaluate(run: Run, people: People | None = None) -> dict[str, Any]:
    """Returns what eval.json holds. `people` is an app to use instead of opening one."""
    plan, config = Plan(run), run.config
    with run.locked():
        prompts = warm_start(run).held_out[: config.eval.prompts]
        if not plan.progress():
            raise PreftuneError(
                f"there is no tuned model for these settings: run `preftune ppo {run.folder}`"
            )
        if plan.is_current("eval"):
            return read_json(run.folder / "eval.json")
        say(f"Evaluating on {len(prompts)} held-out prompts")
        policy, reference = models.policy_sampler(run), models.reference_sampler(run)
        if plan.by_people:
            verdict = _ask_people(run, people or People(run), prompts, policy, reference)
        inputs = plan.eval_inputs()
        tuned, untuned = _draw(run, policy, prompts, "policy"), _draw(run, reference, prompts, "reference")
        if not plan.by_people:
            verdict = _ask_model(run, prompts, tuned, untuned)

        headline = verdict | {
            "kl": mean_kl(policy, reference, prompts, tuned.first_draws),
            "prompts": len(prompts),
        }
        result: dict[str, Any] = headline | {
            "policy": _describe(tuned),
            "reference": _describe(untuned),
            "samples": [
                {"prompt": as_text(prompt), "reference": before[0], "policy": after[0]}
                for prompt, before, after in zip(
                    prompts[:SAMPLE_PAIRS], untuned.texts, tuned.texts, strict=False
                )
            ],
        }
        if config.eval.summaries:
            result["summaries"] = _judge_summaries(run, prompts, tuned, untuned)
        write_text(run.folder / "policy" / "README.md", render_card(run, run.record("ppo")["result"], result))
        with run.producing("eval", inputs) as (out, record):
            write_json(out / "eval.json", result)
            (out / "report.html").write_text(render_report(run, result), encoding="utf-8")
            record["result"] = headline
    (say if result["win_rate_ci"][0] > 0.5 else warn)(describe_eval(result))
    return result


def _draw(run: Run, sampler: Sampler, prompts: list[str], name: str) -> Side:
    generator = seeded(run.config.seed, "eval", name)
    first_draws = sampler.draw(prompts, run.config.eval.samples, generator)
    final = sampler.redraw_incomplete(prompts, first_draws, generator)
    return Side(first_draws, [[reply.text for reply in group] for group in final])


def _ask_model(run: Run, prompts: list[str], tuned: Side, untuned: Side) -> dict[str, Any]:
    judge, settings = models.model_labeler(run), run.config.labeler
    wins = win_shares(*(score_groups(judge, prompts, side.texts) for side in (tuned, untuned)))
    return _verdict(wins, len(prompts), getattr(settings, settings.kind))


def _judge_summaries(run: Run, prompts: list[str], tuned: Side, untuned: Side) -> dict[str, Any]:
    articles, known = list(map(make_fitter(run.config).unwrap, prompts)), run.prompts.references
    baseline = Side([], [[first_sentences(article)] for article in articles])
    references = [known.get(prompt, []) for prompt in prompts]
    result: dict[str, Any] = {
        name: summary_stats(articles, [group[0] for group in side.texts], references)
        for name, side in {"reference": untuned, "policy": tuned, "first_sentences": baseline}.items()
    }
    if not Plan(run).by_people:
        result["win_rate_against_first_sentences"] = _ask_model(run, prompts, tuned, baseline)["win_rate"]
    return result


def _ask_people(
    run: Run, people: People, prompts: list[str], policy: Sampler, reference: Sampler
) -> dict[str, Any]:
    """Blind questions with 2 replies from each model. π wins when the pick is one of its own."""
    origin, seed = Plan(run).comparison_origin(), run.config.seed

    def questions(start: int, count: int) -> list[Question]:
        chosen, generator = (
            prompts_at(prompts, start, count, (seed, "compare")),
            seeded(seed, "compare", start),
        )
        sides = [sampler.draw_complete(chosen, 2, generator) for sampler in (reference, policy)]
        return [
            Question(position, prompt, [reply.text for reply in before + after], TUNED)
            for position, (prompt, before, after) in enumerate(zip(chosen, *sides, strict=True), start)
            if can_be_shown(before + after)
        ]

    def ask(count: int) -> None:
        run.store.add_questions(
            origin, "compare", first_questions(questions, run.store.next_position(origin), count)
        )

    if run.store.count_picks(origin) < run.config.eval.comparisons:
        with people:
            people.collect(Task(origin, origin, run.config.eval.comparisons), ask)
    picks = run.store.picks(origin)
    return _verdict([pick.marked_share for pick in picks], len({pick.prompt for pick in picks}), "people")


def _verdict(wins: list[float], prompts: int, judge: str) -> dict[str, Any]:
    rate = fmean(wins)
    return {
        "win_rate": rate,
        "win_rate_ci": [*wilson_interval(rate, prompts)],
        "judge": judge,
        "judged": len(wins),
    }


@torch.no_grad()
def mean_kl(policy: Sampler, reference: Sampler, prompts: list[str], draws: list[list[Reply]]) -> float:
    """The mean of log(π/ρ) over π's replies, in nats."""
    groups, total = policy.groups(prompts, draws), 0.0
    for batch in batches_by_size([group.size for group in groups], BATCH_TOKENS):
        chosen = [groups[index] for index in batch]
        total += float(
            (policy.model.logprobs(chosen).logprobs - reference.model.logprobs(chosen).logprobs).sum()
        )
    return total / sum(map(len, draws))


def _describe(side: Side) -> dict[str, float]:
    complete = fmean(reply.complete for group in side.first_draws for reply in group)
    return text_stats([text for group in side.texts for text in group])._asdict() | {"complete": complete}
