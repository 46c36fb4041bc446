"""UltraFeedback: an instruction, and completions that a model has rated."""

from statistics import fmean
from typing import Any

from preftune.data.tables import Row
from preftune.labels.formats.ballot import Ballot, Columns, Dropped, Index, Vote, top


def read(row: Row, columns: Columns) -> Ballot:
    scored = [
        (item["response"], score) for item in row.value("completions") if (score := _score(item)) is not None
    ]
    if len(scored) < 2:
        raise Dropped("fewer than 2 candidates")
    best = top({Index(index): score for index, (_, score) in enumerate(scored)})
    return Ballot(row.prompt("instruction"), [text for text, _ in scored], [Vote(best)])


def _score(completion: dict[str, Any]) -> float | None:
    """The mean rating of the aspects. `overall_score` is the last resort: early releases have it wrong."""
    aspects = (completion.get("annotations") or {}).values()
    ratings = [str(aspect.get("Rating")) for aspect in aspects if isinstance(aspect, dict)]
    known = [float(rating) for rating in ratings if rating.isdigit()]
    score = completion.get("fine-grained_score") or (
        fmean(known) if known else completion.get("overall_score")
    )
    return None if score is None else float(score)
