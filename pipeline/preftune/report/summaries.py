"""How summaries compare with references, and how much of the article they copy."""

import re
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

from preftune.data.sentences import sentences
from preftune.report.text_stats import ngrams

ROUGES = ("rouge1", "rouge2", "rougeL")
COPIED_SIZES = (1, 2, 3, 4)


def first_sentences(article: str) -> str:
    return " " + " ".join(sentences(article)[:3])


def summary_stats(
    articles: Sequence[str], summaries: Sequence[str], references: Sequence[list[str]]
) -> dict[str, float]:
    """ROUGE is the F-measure against the closest reference, without stemming."""
    stats = {"copied_sentences": _copied([_sentences(text) for text in articles], map(_sentences, summaries))}
    for size in COPIED_SIZES:
        parts = ([ngrams(_words(text), size) for text in texts] for texts in (articles, summaries))
        stats[f"copied_{size}_grams"] = _copied(*parts)
    if pairs := [(summary, known) for summary, known in zip(summaries, references, strict=True) if known]:
        from torchmetrics.functional.text import rouge_score  # slow to import

        scores = [rouge_score([summary], [known], rouge_keys=ROUGES) for summary, known in pairs]
        stats |= {key: fmean(float(score[f"{key}_fmeasure"]) for score in scores) for key in ROUGES}
    return stats


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def _sentences(text: str) -> list[tuple[str, ...]]:
    return list(filter(None, map(_words, sentences(text))))


def _copied(articles: Iterable[Sequence[Hashable]], summaries: Iterable[Sequence[Hashable]]) -> float:
    pairs = zip(map(set, articles), summaries, strict=True)
    return fmean([part in article for article, summary in pairs for part in summary] or [0])
