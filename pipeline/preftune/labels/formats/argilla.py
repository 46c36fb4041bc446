"""Argilla's exports, from a ranking, label or rating question."""

from typing import Any

from preftune.data.tables import Row, make_row
from preftune.labels.formats.ballot import Ballot, Columns, Dropped, Vote, from_fields, one_question, top

FLAT = ".responses"


def questions(row: Row) -> dict[str, list[dict[str, Any]]]:
    """Each question's responses: nested (`to_json`), flat (`to_datasets`), or as version 1 wrote them."""
    cells = row.cells
    if "fields" in cells and "responses" in cells:
        # This form keeps only the record's status, not each response's.
        status = {"status": "submitted" if cells.get("status") in ("completed", None) else "pending"}
        return {name: [status | item for item in items] for name, items in (cells["responses"] or {}).items()}
    found = {}
    for name, items in cells.items():
        if name.endswith(FLAT):
            parts = (items or [], cells.get(f"{name}.users") or [], cells.get(f"{name}.status") or [])
            found[name.removesuffix(FLAT)] = [
                {"value": value, "user_id": user, "status": status}
                for value, user, status in zip(*parts, strict=True)
            ]
        elif isinstance(items, list) and f"{name}_suggestion" in cells:
            found[name] = items
    return found


def read(row: Row, columns: Columns) -> Ballot:
    answered = {name: items for name, items in questions(row).items() if items}
    name = one_question(row, columns, list(answered))
    votes = [Vote(_choice(item), str(item.get("user_id") or "")) for item in answered.get(name or "", [])]
    return from_fields(make_row(row.path, row.number, row.cells.get("fields") or row.cells), columns, votes)


def _choice(response: dict[str, Any]) -> Any:
    status, value = response.get("status") or "submitted", response["value"]
    if status != "submitted":
        return Dropped(f"not submitted ({status})")
    if isinstance(value, dict):
        value = [
            {"value": name, "rank": rank} for name, rank in zip(value["value"], value["rank"], strict=True)
        ]
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], dict):
        return top({item["value"]: -(item.get("rank") or place) for place, item in enumerate(value, 1)})
    return next(iter(value), None)
