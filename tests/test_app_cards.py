"""The Label tab, driven in Chromium."""

from urllib.parse import urlsplit

import pytest
from browsing import PHONE, cards, click, phase, press, tab, ticket, undo
from playwright.sync_api import expect

from preftune.data.conversations import pack
from preftune.labels.desk import Desk
from preftune.labels.store import Question

AWKWARD = ["<b>x</b>", "$5 or $6 ${1+1} {{y}}", "![i](/fetched.png) <img src=/fetched.png>", "   lead\n\nend"]
# Whether the first of two pieces of an element's text is drawn to the right of the second.
IS_RIGHT_OF = """(element, pieces) => {
  const [first, second] = pieces.map((piece) => {
    const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (nodes.nextNode() && !nodes.currentNode.data.includes(piece));
    const range = new Range(), start = nodes.currentNode.data.indexOf(piece);
    range.setStart(nodes.currentNode, start);
    range.setEnd(nodes.currentNode, start + piece.length);
    return range.getBoundingClientRect().left;
  });
  return first > second;
}"""


def test_two_people_at_once_each_vote_on_what_they_see(app):
    pages, expected = [app.start().visit("a"), app.visit("b")], []
    for turn in range(8):
        expected.append(("ab"[turn % 2], press(pages[turn % 2], str(turn // 2 + 1))[turn // 2]))
    names = [name for (name,) in app.store.rows("SELECT labeler FROM usable ORDER BY id")]
    assert sorted(zip(names, app.winners(), strict=True)) == sorted(expected)
    assert len({text[:-1] for _, text in expected}) == 8


def test_the_pending_question_and_a_vote_in_flight_survive_a_restart(app):
    page = app.start().visit(name="")
    first = press(page, "1")[0]
    pending = cards(page)
    page.reload()
    assert cards(page) == pending
    app.server.close()
    app.start()
    page.reload()
    assert cards(page) == pending
    app.server.close()
    page.keyboard.press("2")
    expect(page.get_by_text("Not saved yet")).to_be_visible()
    app.start()
    expect(page.locator("#count")).to_contain_text("2 of 100")
    assert app.winners() == [first, pending[1]]


def test_slips_of_the_hand_store_one_label_each(app):
    page, sent = app.start().visit(), []
    page.on("request", lambda request: "/answer" in request.url and sent.append(request.post_data_json))
    expected = [cards(page)[0]]
    page.locator(".card").first.dblclick(delay=200)
    expect(page.locator("#prompt")).to_have_text("p1")
    expected.append(cards(page)[2])
    for _ in range(6):
        page.keyboard.down("3")
        page.wait_for_timeout(150)
    page.keyboard.up("3")
    assert page.request.post(f"{app.url}/api/answer", data=sent[0] | {"card": 1}).json()["stored"] is False
    page.locator("#name").press("2")
    page.get_by_role("tab", name="Playground").click()
    page.get_by_placeholder("Type a prompt").wait_for()
    page.keyboard.press("4")
    page.get_by_placeholder("Type a prompt").press("2")
    page.wait_for_timeout(300)
    assert app.winners() == expected


def test_text_is_literal_and_nothing_comes_from_another_host(app):
    page = app.start([Question(0, AWKWARD[2], AWKWARD), Question(1, "p", AWKWARD)]).visit()
    cards(page)
    assert sorted(page.locator(".card span").all_inner_texts()) == sorted(AWKWARD)
    assert page.locator("#prompt").inner_text() == AWKWARD[2]
    assert page.locator("#instruction").inner_text() == "Pick <i>one</i>"
    page.keyboard.press("f")
    page.locator("#note").fill(AWKWARD[2])
    press(page, "Enter")
    tab(page, "Quality")
    expect(page.locator("#flags")).to_contain_text(f"a: {AWKWARD[2]}")
    tab(page, "Answers")
    expect(page.locator(".past .prompt")).to_have_text(AWKWARD[2])
    assert {urlsplit(url).netloc for url in app.requests if url[:4] == "http"} == {f"127.0.0.1:{app.port}"}
    assert not [url for url in app.requests if "fetched" in url]


def test_undo_replaces_a_pick_and_passing_picks_nothing(app):
    page = app.start().visit()
    shown = press(page, "1")
    press(page, "u")
    assert press(page, "3") == shown
    press(page, "s")
    press(page, "a")
    expect(page.locator("#saved")).to_contain_text("Writing a reply teaches more")
    assert app.winners() == [shown[2]]


def test_a_person_writes_corrects_and_sees_what_was_cut_off(app):
    questions = [Question(n, f"p{n}", [f" {n}{x}" for x in "abcd"], cut=[1]) for n in range(2)]
    page = app.start(questions, prompts__system="Be <b>kind</b>", total=2).visit()
    reply, typed = page.get_by_label("Your reply"), "1 was a fuss\n<b>2</b>"
    cards(page)
    assert page.locator(".card", has_text="cut off at the length limit").locator("span").inner_text() == " 0b"
    expect(page.get_by_text("Be <b>kind</b>")).to_be_hidden()
    page.get_by_text("system prompt").click()
    expect(page.get_by_text("Be <b>kind</b>")).to_be_visible()

    page.keyboard.press("w")
    page.keyboard.type(typed)
    page.locator("#prompt").press("1")
    page.keyboard.press("Escape")
    expect(reply).to_be_hidden()
    page.keyboard.press("w")
    page.get_by_role("button", name="Start from 1").click()  # it asks first, and is told no
    expect(reply).to_have_value(typed)
    expect(page.locator("#prompt")).to_be_in_viewport()
    assert app.winners() == []
    shown = press(page, "Control+Enter")
    assert app.winners() == [typed]
    press(page, "u")
    expect(reply).to_have_value(typed)
    page.keyboard.type("!")
    assert press(page, "Meta+Enter") == shown

    third = cards(page)[2].strip()
    page.get_by_role("button", name="Correct 3").click()
    page.keyboard.type(" too")
    page.get_by_role("button", name="Save reply").click()
    expect(page.locator("#waiting")).to_contain_text("All answers are in")
    expect(page.locator("#unsaved")).to_be_hidden()
    assert sorted(app.winners()) == [f"{typed}!", f"{third} too"]


def test_no_failure_loses_a_written_reply_on_a_phone(app):
    page = app.start().visit(viewport={"width": 390, "height": 800})
    reply, text = page.get_by_label("Your reply"), "שלום, עולם"
    page.get_by_role("button", name="Write a reply").click()
    reply.fill("x" * 10_001)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#problem")).to_contain_text("the limit is 10,000")
    expect(reply).to_have_value("x" * 10_001)
    reply.fill(text)
    assert reply.evaluate("e => getComputedStyle(e).direction") == "rtl"
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.route("**/api/write*", lambda route: route.abort())
    page.on("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("Not saved yet")).to_be_visible()
    page.reload()
    page.unroute("**/api/write*")
    expect(reply).to_have_value(text)
    Desk(app.store).answer(ticket(page), "skip")  # in another tab
    page.get_by_role("button", name="Save reply").click()
    expect(page.get_by_label("Your text is kept here")).to_have_value(text)
    expect(page.locator("#prompt")).to_have_text("p1")
    assert (app.winners(), reply.input_value()) == ([], "")


def test_three_people_share_ten_questions_twice_over(app):
    app.start([Question(n, f"p{n}", [f"{n}{x}" for x in "abcd"], wanted=2) for n in range(10)])
    pages = [app.visit(name) for name in "abc"]
    for page in pages:
        cards(page)
    for turn in range(33):
        if pages[turn % 3].locator("#question").is_visible():
            press(pages[turn % 3], str(turn % 4 + 1))
    per_question = "SELECT count(DISTINCT labeler) FROM usable GROUP BY question"
    assert (len(app.winners()), app.store.rows(per_question)) == (20, [(2,)] * 10)


def test_no_card_hides_its_text(app):
    texts = ["\n" * 20 + "late", "a" + "\n" * 20 + "b", "line\n" * 12, ""]
    page = app.start([Question(0, "p", texts)]).visit(viewport={"width": 1366, "height": 650})
    assert sorted(cards(page)) == sorted(texts)
    assert page.locator(".card").evaluate_all("cards => cards.every(c => c.scrollHeight <= c.clientHeight)")
    assert page.locator(".card span", has_text="late").bounding_box()["height"] < 40


def test_two_keys_in_a_moment_make_one_pick(app):
    page = app.start().visit()
    shown = cards(page)
    # As soon as the next question is there, which is sooner than anyone could read it.
    page.evaluate("""() => new MutationObserver((_, watcher) => {
      watcher.disconnect();
      const key = new KeyboardEvent("keydown", { key: "2", bubbles: true });
      setTimeout(() => document.body.dispatchEvent(key));
    }).observe(document.querySelector("#screen"), { childList: true })""")
    press(page, "1")
    cards(page)
    assert (app.winners(), page.locator("#prompt").inner_text()) == ([shown[0]], "p1")


@pytest.mark.parametrize(("typed", "stored"), [("प्रिया", "प्रिया"), ("O\u2019Brien", "o'brien")])
def test_a_click_straight_after_typing_a_name_is_that_persons_pick(app, typed, stored):
    page = app.start().visit(name="")
    shown = cards(page)
    page.get_by_label("Labeling as").fill(typed)
    page.locator(".card").nth(2).click()
    expect(page.locator("#count")).to_contain_text("1 of 100")
    assert (app.winners(), app.store.rows("SELECT labeler FROM usable")) == ([shown[2]], [(stored,)])


def test_keys_work_on_a_russian_layout(app):
    page = app.start().visit()
    cards(page)
    page.locator("body").dispatch_event("keydown", {"key": "ф", "code": "KeyA"})
    expect(page.locator("#saved")).to_contain_text("Marked all bad")


def test_selecting_a_cards_text_is_no_pick(app):
    page = app.start([Question(0, "p", [f"some words to select, {n}" for n in range(4)])]).visit()
    cards(page)
    box = page.locator(".card span").first.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + 120, box["y"] + 10, steps=5)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()").startswith("some words")
    assert [press(page, "2")[1]] == app.winners()


@pytest.mark.parametrize("screen", [{"viewport": {"width": 1366, "height": 650}}, PHONE])
def test_a_long_prompt_is_whole_and_one_that_ends_in_blank_lines_is_not_pushed_away(app, screen):
    prompts = ["Long article. " * 200, "Short." + "\n" * 40]
    questions = [
        Question(n, text, list("abcd"), text_key="longer" if n == 0 else None)
        for n, text in enumerate(prompts)
    ]
    page = app.start(questions).visit(**screen)
    prompt = page.locator("#prompt")
    cards(page)
    assert prompt.evaluate("e => e.scrollHeight <= e.clientHeight && e.getBoundingClientRect().top > 0")
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
    expect(page.get_by_text("This prompt was too long")).to_be_visible()
    page.locator(".card").last.click()
    expect(prompt).to_have_text("Short.")
    expect(prompt).to_be_in_viewport(ratio=0.99)
    assert prompt.bounding_box()["height"] < 100
    expect(page.get_by_text("This prompt was too long")).to_be_hidden()


def test_right_to_left_text_is_in_order_in_a_chat_a_frame_and_the_instruction(app):
    text = "שלום PPO עולם"
    chat = pack([{"role": "system", "content": "Be kind."}, {"role": "user", "content": text}])
    questions = [Question(0, chat, list("abcd")), Question(1, f"Title: {text} TL;DR:", list("abcd"))]
    frame = {"prompts__prefix": "Title: ", "prompts__suffix": " TL;DR:"}
    page = app.start(questions, labeler__instruction=text, **frame).visit()
    for _ in questions:
        cards(page)
        for place in ("#prompt", "#instruction"):
            assert page.locator(place).evaluate(IS_RIGHT_OF, ["שלום", "עולם"])
        press(page, "1")


def test_on_a_phone_a_hanging_save_shows_at_once_and_leaving_is_warned_of(app):
    page, held = app.start([Question(0, "Long article. " * 200, list("abcd"))]).visit(**PHONE), []
    shown = cards(page)
    page.route("**/api/answer*", lambda route: held.append(route))
    page.locator(".card").last.tap()
    expect(page.get_by_text("Not saved yet")).to_be_in_viewport(ratio=1, timeout=5000)
    with page.expect_event("dialog") as warning:
        page.close(run_before_unload=True)
    assert warning.value.type == "beforeunload"
    warning.value.dismiss()
    held[0].continue_()
    expect(page.locator("#count")).to_contain_text("1 of 100")
    assert app.winners() == [shown[3]]


def test_on_a_phone_every_tab_shows_the_phase_and_every_target_is_44_px(app):
    page = app.start().visit(**PHONE)
    press(page, "1")
    small = """all => all.filter(e => e.offsetParent && Math.min(e.offsetWidth, e.offsetHeight) < 44)
      .map(e => e.outerHTML)"""
    tabs = {
        "Label": ".card",
        "Answers": ".past",
        "Quality": "#people",
        "Run": "#halt",
        "Playground": "#trying",
    }
    for title, content in tabs.items():
        tab(page, title)
        expect(page.locator(content).first).to_be_visible()
        expect(page.locator("#phase")).to_be_visible()
        assert (
            page.locator(".ours :is(button, a, input, textarea, summary), [role=tab]").evaluate_all(small)
            == []
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_an_undone_question_comes_back_from_an_older_tab_in_a_halt_and_after_new_settings(app):
    older = app.start().visit()
    first, newer = press(older, "1"), app.visit()
    second = press(newer, "1")
    undo(older)
    assert (cards(older), app.winners()) == (first, [second[0]])
    press(older, "2")
    app.store.halt("b", "")
    expect(older.locator("#waiting")).to_contain_text("halted by b")
    undo(older)
    assert press(older, "3") == first
    app.store.unhalt()
    app.desk.task = app.desk.task._replace(origin="other prompts")
    undo(older)
    assert press(older, "4") == first
    assert app.winners() == [second[0], first[3]]


def test_two_people_at_the_target_see_the_target(app):
    pages = [app.start(total=1).visit("a"), app.visit("b")]
    for action in (cards, lambda page: press(page, "1")):
        for page in pages:
            action(page)
    assert len(app.winners()) == 2
    expect(pages[1].locator("#count")).to_have_text("1 of 1")


def test_a_page_from_an_earlier_run_on_the_port_reloads(app):
    page = app.start().visit()
    cards(page)
    app.server.close()
    app.start([Question(0, "new", list("abcd"))], name="later")
    expect(page.locator("#prompt")).to_have_text("new")
    expect(page.locator("#place")).to_have_text("later")


@pytest.mark.parametrize("fault", ["restart", "offline"])
def test_every_tab_recovers(app, fault):
    page = app.start().visit()
    press(page, "1")
    tab(page, "Run")
    page.get_by_label("Something wrong").fill("still here")
    app.server.close() if fault == "restart" else page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    app.start() if fault == "restart" else page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Halt the run")
    phase(page, "halted")
    assert app.store.halt_reason() == "a (still here)"
    tab(page, "Quality")
    expect(page.locator("#people tr")).to_have_count(2)
    tab(page, "Playground")
    page.get_by_label("Prompt", exact=True).last.fill("The door")
    click(page, "Sample")
    expect(page.locator("#trial")).to_contain_text("no tuned model yet")
