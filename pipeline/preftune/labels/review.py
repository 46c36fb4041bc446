"""A person's past answers. Blind comparisons are not among them, since the results unmask the models."""

from typing import NamedTuple

from preftune.labels.desk import Desk, Outcome, Showing
from preftune.labels.store import KNOWN, PEOPLE

PAGE = 20
_OWN = f"labeler = ? AND pool IN ('{PEOPLE}', '{KNOWN}') AND undone_at IS NULL AND answered_at NOT NULL"


class Past(NamedTuple):
    showing: Showing
    outcome: Outcome
    card: int | None
    written: str | None
    instruction: str | None


def count_past(desk: Desk, labeler: str) -> int:
    return desk.store.value(f"SELECT count(*) FROM answers WHERE {_OWN}", [labeler])


def past_answers(desk: Desk, labeler: str, page: int = 0) -> list[Past]:
    """Newest first. One that was changed keeps its place."""
    rows = desk.store.rows(
        "SELECT ticket, outcome, (SELECT key FROM json_each(shown_order) WHERE value = best), written,"
        f" instruction FROM answers WHERE {_OWN} ORDER BY shown_at DESC, id DESC LIMIT ? OFFSET ?",
        [labeler, PAGE, page * PAGE],
    )
    return [Past(desk.showing(ticket), *cells) for ticket, *cells in rows]


def change(desk: Desk, ticket: str, choice: int | str | None) -> None:
    """To a card, a written reply, or None for all bad. The old answer goes only if the new one is stored."""
    with desk.store.transaction():
        again = desk.reopen(ticket)
        if isinstance(choice, str):
            desk.write(again, choice)
        else:
            desk.answer(again, "all_bad" if choice is None else "pick", choice)
        desk.store.rows(
            "UPDATE answers SET (shown_at, seconds, instruction) ="
            " (SELECT shown_at, seconds, instruction FROM answers WHERE ticket = ?) WHERE ticket = ?",
            [ticket, again],
        )
