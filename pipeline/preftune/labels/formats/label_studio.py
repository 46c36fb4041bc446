"""Label Studio's JSON export, from a Pairwise, Choices or Ranker control."""

from typing import Any

from preftune.data.tables import Row, column_key, make_row
from preftune.labels.formats.ballot import (
    TIE,
    Ballot,
    Columns,
    Dropped,
    Index,
    Vote,
    find_prompt,
    from_fields,
    one_question,
)

CONTROLS = ("pairwise", "choices", "ranker")
SIDES = {"left": Index(0), "right": Index(1)}


def read(row: Row, columns: Columns) -> Ballot:
    """Drafts and predictions lie outside `annotations`, so they are never read."""
    data = make_row(row.path, row.number, row.value("data"))
    votes = [_vote(row, columns, annotation) for annotation in row.value("annotations") or []]
    for items in data.cells.values():
        if (
            isinstance(items, list)
            and items
            and all(isinstance(item, dict) and "id" in item for item in items)
        ):
            texts = [item.get("body") or item.get("title") or item["html"] for item in items]
            names = [column_key(str(item["id"])) for item in items]
            # An id may be a number, which must not be taken for a place in the list.
            places = {name: Index(place) for place, name in enumerate(names)}
            votes = [Vote(places.get(column_key(str(choice)), choice), who) for choice, who in votes]
            return Ballot(find_prompt(data, columns) or "", texts, votes, names)
    return from_fields(data, columns, votes)


def _vote(row: Row, columns: Columns, annotation: dict[str, Any]) -> Vote:
    who = annotation.get("completed_by") or ""
    who = str(who.get("id", "") if isinstance(who, dict) else who)
    if annotation.get("was_cancelled"):
        return Vote(Dropped("cancelled"), who)
    results = {part.get("from_name", ""): part for part in annotation["result"] if part["type"] in CONTROLS}
    if (name := one_question(row, columns, list(results))) is None:
        return Vote(None, who)
    value = results[name]["value"]
    if "selected" in value:
        return Vote(SIDES.get(value["selected"]), who)
    if "choices" in value:
        return Vote(Dropped(TIE) if value["choices"][1:] else next(iter(value["choices"]), None), who)
    if len(value["ranker"]) > 1:
        return Vote(Dropped("sorted into buckets, not ranked"), who)
    (order,) = value["ranker"].values()
    return Vote(order[0], who)
