import json
import random
from collections import Counter

import pytest

from preftune.errors import PreftuneError
from preftune.labels import quality
from preftune.labels.desk import BadAnswer, Desk, Task
from preftune.labels.store import PEOPLE, Question, Store
from preftune.labels.team import add_known_questions, password_matches, read_logins


class Clock:
    now = 0.0

    def __call__(self):
        self.now += 1
        return self.now


@pytest.fixture
def make_desk(tmp_path):
    def make(questions=10, wanted=1, total=1000):
        store = Store(tmp_path / "labels.sqlite")
        store.rows("PRAGMA synchronous = OFF")
        made = [Question(n, f"p{n}", [f"{n}{x}" for x in "abcd"], wanted=wanted) for n in range(questions)]
        store.add_questions("o", "train", made)
        return Desk(store, Task("o", PEOPLE, total), clock=Clock())

    return make


def pick(desk, name, ending=None):
    """The card with this ending, or else the first."""
    showing = desk.question_for(name)
    if showing:
        card = next((i for i, text in enumerate(showing.cards) if text[-1] == ending), 0)
        desk.answer(showing.ticket, "pick", card)
    return showing


def winners(desk):
    return [pick.candidates[pick.best] for pick in desk.store.picks(PEOPLE)]


def test_overlap_fills_up_and_an_abandoned_question_returns(make_desk):
    desk, seen = make_desk(wanted=2), {name: [] for name in "abc"}
    abandoned = desk.question_for("gone")
    for expected in (19, 20):
        for name in "abc" * 10:
            if showing := pick(desk, name):
                seen[name].append(showing.prompt)
        assert len(winners(desk)) == expected
        desk.clock.now += 600
    assert all(len(prompts) == len(set(prompts)) for prompts in seen.values())
    assert desk.question_for("gone") is None
    assert desk.answer(abandoned.ticket, "pick", 0)  # late, but a person's work all the same
    assert winners(desk).count(abandoned.cards[0]) >= 1
    assert len(winners(desk)) == 21


def test_a_repeat_of_an_undone_vote_or_of_the_undo_changes_nothing(make_desk):
    desk = make_desk()
    first = pick(desk, "a")
    waiting = desk.question_for("a")
    for _ in range(2):
        desk.undo(first.ticket)
        assert not desk.answer(first.ticket, "pick", 0)
    again = desk.question_for("a")
    assert again[1:] == first[1:]
    desk.answer(again.ticket, "pick", 2)
    assert winners(desk) == [first.cards[2]]
    assert desk.question_for("a") == waiting


@pytest.mark.parametrize("card", [None, -1, 4])
def test_a_card_that_was_not_shown_is_refused(make_desk, card):
    desk = make_desk()
    with pytest.raises(BadAnswer):
        desk.answer(desk.question_for("a").ticket, "pick", card)
    assert winners(desk) == []


def test_a_skip_goes_to_others_and_all_bad_and_flagged_ones_do_not(make_desk):
    desk = make_desk(3)
    for outcome in ("skip", "all_bad", "flag"):
        desk.answer(desk.question_for("a").ticket, outcome, 0)
    assert desk.question_for("a") is None
    assert winners(desk) == []
    assert pick(desk, "b").prompt == "p0"
    assert desk.question_for("b") is None


def test_nothing_is_handed_out_past_the_target_or_during_a_halt(make_desk):
    desk = make_desk(total=3)
    desk.store.halt("a", "")
    assert pick(desk, "a") is None
    desk.store.unhalt()
    pick(desk, "a"), pick(desk, "a")
    assert desk.progress() == (2, 3, 3)  # the clock ticks three times a pick
    assert [bool(pick(desk, "a")) for _ in range(2)] == [True, False]


def test_always_the_first_card_gives_even_winners_and_is_flagged(make_desk):
    desk = make_desk(600)
    for _ in range(400):
        pick(desk, "lazy")
    assert all(50 < count < 150 for count in Counter(text[-1] for text in winners(desk)).values())
    for turn in range(200):
        desk.answer(desk.question_for("fair").ticket, "pick", turn % 4)
    fair, lazy = quality.people(desk.store)
    assert (lazy.habit, lazy.card_shares, lazy.kinds["pick"]) == (0, [1, 0, 0, 0], 400)
    assert (fair.habit, fair.median_seconds) == (None, 1)
    for excluded, count in [(True, 200), (False, 600)]:
        desk.store.set_excluded("lazy", excluded)
        assert len(winners(desk)) == count


def test_agreement_by_hand(make_desk):
    desk = make_desk(4, wanted=2)
    assert quality.agreement(desk.store) is None
    for name, endings in [("a", "aabb"), ("b", "aaba")]:
        for ending in endings:
            pick(desk, name, ending)
    # 8 picks, 5 of a and 3 of b: α = 1 - (2/8) / (2·5·3 / (8·7))
    assert quality.agreement(desk.store) == pytest.approx((4, 0.75, 0.25, 8 / 15))


def test_known_answers_are_mixed_in_scored_and_never_trained_on(make_desk, tmp_path):
    rows = [{"prompt": f"k{n}", "candidates": ["ka", "kb", "kc", "kd"], "best": 1} for n in range(20)]
    (path := tmp_path / "known.jsonl").write_text("\n".join(map(json.dumps, rows)))
    desk = make_desk(200)
    desk.known_origin, desk.known_share = add_known_questions(desk.store, path), 0.1
    assert add_known_questions(desk.store, path) == desk.known_origin
    for _ in range(50):
        pick(desk, "right", "b"), pick(desk, "wrong", "c")
    right, wrong = quality.people(desk.store)
    assert [(p.known_right, p.kinds["known"], p.misses_known) for p in (right, wrong)] == [
        (5, 5, False),
        (0, 5, True),
    ]
    assert len(winners(desk)) == 90
    path.write_text(json.dumps(rows[0] | {"best": 4}))
    with pytest.raises(PreftuneError, match=r"row 1: the pick must be from 0 to 3"):
        add_known_questions(desk.store, path)


@pytest.mark.parametrize("seed", range(5))
def test_under_random_use_the_stored_winners_are_the_texts_that_people_chose(make_desk, seed):
    desk, rng, chosen, showings = make_desk(40, wanted=2), random.Random(seed), {}, []
    answered = set()
    for _ in range(300):
        if showing := desk.question_for(rng.choice("abc")):
            showings.append(showing)
        showing, card, action = rng.choice(showings[-6:]), rng.randrange(4), rng.random()
        if action < 0.7:
            desk.answer(showing.ticket, "pick", card)
            if showing.ticket not in answered:
                chosen[showing.ticket] = showing.cards[card]
            answered.add(showing.ticket)
        elif action < 0.9:
            desk.undo(showing.ticket)
            chosen.pop(showing.ticket, None)
        else:
            desk.clock.now += 600
    assert sorted(winners(desk)) == sorted(chosen.values())
    assert len(chosen) > 20


def test_logins(tmp_path):
    (path := tmp_path / "logins").write_text("# team\r\nFirst One: se:crét\r\n\r\n", encoding="utf-8")
    logins = read_logins(path)
    assert password_matches(logins, "first one", "se:crét")
    assert not password_matches(logins, "first one", "") and not password_matches(logins, "other", "")
    path.write_text("hunter2\n")
    with pytest.raises(PreftuneError, match="line 1") as error:
        read_logins(path)
    assert "hunter2" not in str(error.value)
