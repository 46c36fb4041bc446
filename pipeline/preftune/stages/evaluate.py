"""Evaluate: π against ρ on held-out prompts, judged by the labeler and never by the reward model."""

from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from preftune.compute.seeding import prompts_at, seeded
from preftune.config import Config
from preftune.console import say
from preftune.data.conversations import as_text
from preftune.data.splitting import unwrap
from preftune.labels.scorers import Scorer, score_groups, win_shares
from preftune.labels.store import Pick, Question, Store
from preftune.lm.asking import are_complete, first_questions
from preftune.lm.divergence import mean_kl
from preftune.lm.sampling import Reply, Sampler
from preftune.report.intervals import grouped_interval
from preftune.report.summaries import first_sentences, summary_stats
from preftune.report.text_stats import text_stats
from preftune.results import Evaluation, SamplePair, Split, Summaries, TextFigures

SAMPLE_PAIRS = 16
Texts = list[list[str]]


class Side(NamedTuple):
    """One model's replies to each prompt."""

    first_draws: list[list[Reply]]
    texts: Texts  # as a user gets them: drawn again if they had no place to cut


class Contest:
    def __init__(self, config: Config, split: Split, tuned: Path) -> None:
        self.config, self.split, self.prompts = config, split, split.held_out[: config.eval.prompts]
        say(f"Evaluating on {len(self.prompts)} held-out prompts")
        self.policy, self.reference = Sampler.load(str(tuned), config), Sampler.load(config.model, config)

    def ask(self, store: Store, origin: str, count: int) -> None:
        """Add at least 1 and at most `count` blind comparisons, each with one reply of each model."""
        store.add_questions(
            origin, "compare", first_questions(self._pairs, store.next_position(origin), count)
        )

    def evaluate(self, judge: Scorer | list[Pick]) -> Evaluation:
        """By a model labeler, or by people's answers to the blind comparisons."""
        tuned, untuned = self._draw(self.policy, "policy"), self._draw(self.reference, "reference")
        if isinstance(judge, list):
            verdict = _verdict(
                [pick.marked_share for pick in judge], [pick.prompt for pick in judge], "people"
            )
        else:
            wins = judged_wins(judge, self.prompts, tuned.texts, untuned.texts)
            verdict = _verdict(wins, self.prompts, self.config.labeler.name)
        pairs = zip(self.prompts[:SAMPLE_PAIRS], untuned.texts, tuned.texts, strict=False)
        return Evaluation(
            **verdict,
            kl=mean_kl(self.policy, self.reference, self.prompts, tuned.first_draws),
            prompts=len(self.prompts),
            policy=_describe(tuned),
            reference=_describe(untuned),
            samples=[SamplePair(prompt=as_text(p), reference=old[0], policy=new[0]) for p, old, new in pairs],
            summaries=self._summaries(judge, tuned.texts, untuned.texts)
            if self.config.eval.summaries
            else None,
        )

    def _pairs(self, start: int, count: int) -> list[Question]:
        name = self.config.seed, "compare"
        chosen, generator = prompts_at(self.prompts, start, count, name), seeded(*name, start)
        sides = [sampler.draw_complete(chosen, 1, generator) for sampler in (self.reference, self.policy)]
        return [
            Question(position, prompt, [reply.text for reply in before + after], marked=[1])
            for position, (prompt, before, after) in enumerate(zip(chosen, *sides, strict=True), start)
            if are_complete(before + after)
        ]

    def _draw(self, sampler: Sampler, name: str) -> Side:
        generator = seeded(self.config.seed, "eval", name)
        first_draws = sampler.draw(self.prompts, self.config.eval.samples, generator)
        final = sampler.redraw_incomplete(self.prompts, first_draws, generator)
        return Side(first_draws, [[reply.text for reply in group] for group in final])

    def _summaries(self, judge: Scorer | list[Pick], tuned: Texts, untuned: Texts) -> Summaries:
        articles = [unwrap(prompt, self.config.prompts) for prompt in self.prompts]
        baseline = [[first_sentences(article)] for article in articles]
        references = [self.split.references.get(prompt, []) for prompt in self.prompts]
        stats = {
            name: summary_stats(articles, [group[0] for group in texts], references)
            for name, texts in {"reference": untuned, "policy": tuned, "first_sentences": baseline}.items()
        }
        wins = None if isinstance(judge, list) else fmean(judged_wins(judge, self.prompts, tuned, baseline))
        return Summaries(**stats, win_rate_against_first_sentences=wins)


def judged_wins(judge: Scorer, prompts: list[str], ours: Texts, theirs: Texts) -> list[float]:
    return win_shares(score_groups(judge, prompts, ours), score_groups(judge, prompts, theirs))


def _verdict(wins: list[float], prompts: list[str], judge: str) -> dict[str, Any]:
    interval = grouped_interval(wins, prompts)
    return {"win_rate": fmean(wins), "win_rate_ci": interval, "judge": judge, "judged": len(wins)}


def _describe(side: Side) -> TextFigures:
    complete = fmean(reply.complete for group in side.first_draws for reply in group)
    return TextFigures(
        **text_stats([text for group in side.texts for text in group])._asdict(), complete=complete
    )
