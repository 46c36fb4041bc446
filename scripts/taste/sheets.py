"""Sheets for a reader who stands in for a person: questions to answer, and replies to judge blind."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from preftune import Run
from preftune.digest import derive_seed
from preftune.labels.desk import Desk
from preftune.labels.store import PEOPLE, Question
from preftune.run.plan import Plan

LETTERS = "ABCDEFGHIJ"
READER = "model"
ANSWERING = """Give one line for each question, in one of three forms:
  7: B                 the best reply, if it is usable or nearly so
  7: write Some text.  your own reply, or a corrected one, if none will do ({writes} more at most)
  7: bad               if none is on the right track and you do not write one"""
JUDGING = """Give one line for each prompt: all the letters from best to worst, with = between equals,
then a bar and the letters of the replies that the rubric's author would use unchanged.
  7: C > A = D > B | C"""


class Written(NamedTuple):
    text: str
    complete: bool


class Verdict(NamedTuple):
    places: dict[str, int]  # by system; 0 is the best
    usable: list[str]


Replies = dict[str, dict[str, Written]]  # by system, then by prompt


def question_sheet(run: Run, writes: int) -> str:
    questions = [
        (q.prompt, [Written(t, i not in q.cut) for i, t in enumerate(q.candidates)]) for q in _open(run)
    ]
    return _sheet(run.config.prompts.system, ANSWERING.format(writes=writes), questions)


def take_answers(run: Run, answers: Path) -> None:
    """Through the desk, as the app does."""
    desk, questions, lines = Desk(run.store, Plan(run).labeling), _open(run), dict(_lines(answers))
    for number, question in enumerate(questions, 1):
        showing, answer = desk.question_for(READER), lines[number]
        assert showing and sorted(showing.cards) == sorted(question.candidates)
        if answer.startswith("write "):
            desk.write(showing.ticket, answer.removeprefix("write "))
        elif answer == "bad":
            desk.answer(showing.ticket, "all_bad")
        else:
            desk.answer(
                showing.ticket, "pick", showing.cards.index(question.candidates[LETTERS.index(answer)])
            )


def judging_sheet(rubric: str, replies: Replies) -> str:
    shown = [(prompt, [replies[system][prompt] for system in order]) for prompt, order in _shuffled(replies)]
    return _sheet(rubric, JUDGING, shown)


def read_verdicts(replies: Replies, answers: Path) -> list[Verdict]:
    verdicts, lines = [], dict(_lines(answers))
    for number, (_, order) in enumerate(_shuffled(replies), 1):
        (ranking, usable), systems = lines[number].split("|"), dict(zip(LETTERS, order, strict=False))
        ranks = [re.findall("[A-Z]", rank) for rank in ranking.split(">")]
        places = {systems[letter]: place for place, rank in enumerate(ranks) for letter in rank}
        assert places.keys() == replies.keys(), f"line {number} does not rank every reply"
        verdicts.append(Verdict(places, [systems[letter] for letter in re.findall("[A-Z]", usable)]))
    return verdicts


def _open(run: Run) -> list[Question]:
    return list(run.store.unanswered(Plan(run).origin, PEOPLE).values())


def _shuffled(replies: Replies) -> Iterator[tuple[str, list[str]]]:
    for prompt in next(iter(replies.values())):
        yield prompt, random.Random(derive_seed("sides", prompt)).sample(sorted(replies), len(replies))


def _sheet(rubric: str, task: str, questions: list[tuple[str, list[Written]]]) -> str:
    lines = [f"Rubric: {rubric.strip()}", "", task]
    for number, (prompt, replies) in enumerate(questions, 1):
        lines += ["", f"{number}: {prompt}"]
        for letter, (text, complete) in zip(LETTERS, replies, strict=False):
            lines.append(f"  {letter} {json.dumps(text, ensure_ascii=False)}" + " (cut off)" * (not complete))
    return "\n".join(lines) + "\n"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, answer in re.findall(r"(?m)^\s*(\d+):(.*)$", path.read_text("utf-8")):
        yield int(number), answer.strip()
