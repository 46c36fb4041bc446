"""The Answers, Quality and Run tabs, on made-up questions."""

import json

from browsing import cards, click, phase, press, tab
from playwright.sync_api import expect

from preftune.data.conversations import pack
from preftune.labels import review
from preftune.labels.store import KNOWN, Question
from preftune.labels.team import add_known_questions


def answer(desk, name, outcome="pick", card=0):
    desk.answer(desk.question_for(name).ticket, outcome, card)


def test_a_person_changes_past_answers_and_none_is_lost_or_doubled(app):
    page = app.start().visit()
    for _ in range(review.PAGE + 1):
        answer(app.desk, "a")
    answer(app.desk, "b")
    before = app.winners()
    tab(page, "Answers")
    click(page, "Older")
    oldest = page.locator(".past")
    expect(oldest.locator(".prompt")).to_have_text(["p0"])
    click(page, "Save my reply")
    expect(page.locator("#problem")).to_contain_text("the reply is empty")
    assert app.winners() == before
    chosen = oldest.locator(".box").nth(2).inner_text()
    click(page, chosen)
    expect(oldest.locator("[aria-pressed=true]")).to_have_text(chosen)
    assert app.winners() == [*before[1:], chosen]
    oldest.get_by_label("Your own reply").fill("mine")
    click(page, "Save my reply")
    expect(oldest.locator("textarea.chosen")).to_have_value("mine")
    assert app.winners() == [*before[1:], "mine"]


def test_quality_adds_up_reads_as_text_and_leaves_out_the_person_named(app):
    chat = pack([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}])
    app.start([Question(n, chat if n == 0 else f"p{n}", list("abcd")) for n in range(20)])
    for outcome in ["flag", "all_bad", *["pick"] * 8, "skip"]:
        answer(app.desk, "an", outcome)
    app.desk.write(app.desk.question_for("an").ticket, "mine")
    answer(app.desk, "ana")
    tab(page := app.visit(), "Quality")
    row = page.locator("tr", has=page.get_by_text("an", exact=True))
    expect(row).to_contain_text("favours card 1")
    assert row.locator("td").all_inner_texts()[:8] == ["12", "8", "1", "1", "1", "1", "0", "0"]
    assert page.locator("#flags .prompt").inner_text().split() == ["System", "Be", "kind.", "User", "Hello"]
    click(row, "Leave out")
    expect(row).to_contain_text("left out")
    assert (app.store.excluded(), len(app.winners())) == (["an"], 1)
    click(row, "Take back in")
    expect(row).not_to_contain_text("left out")
    assert len(app.winners()) == 10


def test_a_known_question_is_asked_once_and_bad_answers_are_warned_of(app, tmp_path):
    rows = [{"prompt": f"k{n}", "candidates": ["right", "x", "y", "z"], "best": 0} for n in (0, 0, 1, 2)]
    (path := tmp_path / "known.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = app.start(labels__known_answers=str(path), labels__known_share=0.5).visit()
    for turn in range(10):
        if turn == 4:
            path.write_text(path.read_text().replace('"z"', '"edited"'))
            app.desk.known_origin = add_known_questions(app.store, path)
        press(page, "2" if cards(page)[0] == "right" else "1")
    asked = "SELECT prompt FROM answers JOIN questions ON questions.id = question WHERE pool = ?"
    assert app.store.rows(f"{asked} ORDER BY 1", [KNOWN]) == [("k0",), ("k1",), ("k2",)]
    tab(page, "Quality")
    expect(page.locator("#people")).to_contain_text("3 (0 right)")
    expect(page.locator("#people")).to_contain_text("misses the known answers")


def test_a_halt_asks_first_and_every_reason_is_kept(app):
    page = app.start().visit()
    tab(page, "Run")
    for reason, is_sure in [("slip", False), ("first", True), ("second", True)]:
        page.get_by_label("Something wrong").fill(reason)
        page.once("dialog", lambda dialog, is_sure=is_sure: dialog.accept() if is_sure else dialog.dismiss())
        click(page, "Halt the run")
        expect(page.locator("#halt[aria-busy]")).to_have_count(0)
    phase(page, "halted")
    expect(page.locator("#phase")).to_contain_text("by a (first) and a (second)")
