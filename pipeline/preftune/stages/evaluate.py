"""Evaluate: the tuned model against the untuned one on held-out prompts, judged by the labeler.

The reward model never judges.
"""

from statistics import fmean

from preftune.compute.seeding import seeded
from preftune.data.conversations import as_text
from preftune.data.splitting import unwrap
from preftune.labels.scorers import Scorer
from preftune.labels.store import Pick, Rejection
from preftune.lm.contest import Contest, Side, Texts, judged_by_people
from preftune.lm.divergence import mean_kl
from preftune.lm.sampling import Sampler
from preftune.report.summaries import first_sentences, summary_stats
from preftune.report.text_stats import text_stats
from preftune.results import Evaluation, SamplePair, Split, Summaries, TextFigures

SAMPLE_PAIRS = 16
Judge = Scorer | list[Pick | Rejection]


def evaluate(contest: Contest, split: Split, reference: Sampler, judge: Judge) -> Evaluation:
    """By a model labeler, or by people's answers to the blind comparisons. `reference` is ρ."""
    (config, prompts, policy, _), (tuned, untuned) = contest, contest.draw()
    if isinstance(judge, list):
        verdict = judged_by_people(judge)
    else:
        verdict = contest.judged_by(judge, tuned.texts, untuned.texts)
    draws = tuned.first_draws
    if config.serving_temperature != config.sampling.temperature:  # the KL's target is for the second
        draws = policy.at(config.sampling.temperature).draw(prompts, 1, seeded(config.seed, "eval", "kl"))
    pairs = zip(prompts[:SAMPLE_PAIRS], untuned.texts, tuned.texts, strict=False)
    return Evaluation(
        **dict(verdict),
        kl=mean_kl(policy, reference, prompts, draws),
        prompts=len(prompts),
        policy=_describe(tuned),
        reference=_describe(untuned),
        samples=[SamplePair(prompt=as_text(p), reference=old[0], policy=new[0]) for p, old, new in pairs],
        summaries=_summaries(contest, split, judge, tuned.texts, untuned.texts)
        if config.eval.summaries
        else None,
    )


def _summaries(contest: Contest, split: Split, judge: Judge, tuned: Texts, untuned: Texts) -> Summaries:
    articles = [unwrap(prompt, contest.config.prompts) for prompt in contest.prompts]
    baseline = [[first_sentences(article)] for article in articles]
    references = [split.references.get(prompt, []) for prompt in contest.prompts]
    stats = {
        name: summary_stats(articles, [group[0] for group in texts], references)
        for name, texts in {"reference": untuned, "policy": tuned, "first_sentences": baseline}.items()
    }
    wins = None if isinstance(judge, list) else contest.judged_by(judge, tuned, baseline).win_rate
    return Summaries(**stats, win_rate_against_first_sentences=wins)


def _describe(side: Side) -> TextFigures:
    complete = fmean(reply.complete for group in side.first_draws for reply in group)
    stats = text_stats([text for group in side.texts for text in group])
    return TextFigures(**stats._asdict(), complete=complete)
