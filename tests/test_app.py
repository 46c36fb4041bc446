"""The labeling app, driven in Chromium."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from preftune.errors import PreftuneError
from preftune.labels.desk import Desk, Task
from preftune.labels.store import PEOPLE, Question, Store
from preftune.run.plan import Plan
from preftune.runner.people import People
from preftune_ui.project import Attempt, Project
from preftune_ui.server import build_app, serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
AWKWARD = ["<b>x</b>", "$5 or $6 ${1+1} {{y}}", "![i](/fetched.png) <img src=/fetched.png>", "   lead\n\nend"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


class App:
    def __init__(self, path, browser, stack):
        self.store, self.browser, self.stack, self.server = Store(path), browser, stack, ExitStack()
        self.port, self.requests = 0, []
        stack.enter_context(self.server)

    def start(self, questions=None, logins=None, wanted=1, **more):
        numbered = [Question(n, f"p{n}", [f"{n}{x}" for x in "abcd"], wanted=wanted) for n in range(40)]
        self.store.add_questions("o", "train", questions or numbered)
        desk = Desk(Store(self.store.path), Task("o", PEOPLE, 100))

        def try_prompt(text):
            return Attempt(f"{text} before", -0.5), Attempt(f"{text} after", 1.25)

        project = Project(
            "run", "Pick <i>one</i>", desk, logins or {}, lambda: "ok", lambda: None, try_prompt, **more
        )
        listener = self.server.enter_context(socket.create_server(("127.0.0.1", self.port)))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.server.enter_context(serving(build_app(project), listener))
        return self

    def visit(self, name="a", **options):
        page = self.stack.enter_context(self.browser.new_context(**options)).new_page()
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(f"{self.url}/?name={name}")
        return page

    def winners(self):
        return [pick.candidates[pick.best] for pick in self.store.picks(PEOPLE)]


@pytest.fixture
def app(tmp_path, browser):
    with ExitStack() as stack:
        yield App(tmp_path / "labels.sqlite", browser, stack)


def cards(page, count=4):
    expect(page.locator(".card")).to_have_count(count)
    return page.locator(".card span").all_text_contents()


def press(page, key, count=4):
    """Returns the cards that were on screen, once the next ones are."""
    shown, question = cards(page, count), page.locator("#question")
    ticket = question.get_attribute("data-ticket")
    page.keyboard.press(key)
    expect(page.locator(f'#question[data-ticket="{ticket}"]:visible')).to_have_count(0)
    return shown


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
    page.on("request", lambda request: request.url.endswith("answer") and sent.append(request.post_data_json))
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
    page.get_by_role("tab", name="Quality").click()
    expect(page.get_by_label("Flagged questions")).not_to_have_value("")
    assert f"a: {AWKWARD[2]}" in page.get_by_label("Flagged questions").input_value()
    page.get_by_role("tab", name="Run").click()
    expect(page.locator("#status textarea")).to_have_value("ok")
    page.get_by_role("tab", name="Playground").click()
    page.get_by_placeholder("Type a prompt").fill(AWKWARD[2])
    page.keyboard.press("Enter")
    expect(page.get_by_label("Tuned model π", exact=True)).to_have_value(f"{AWKWARD[2]} after")
    expect(page.get_by_label("Reward of ρ")).to_have_value("-0.50")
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
    page = app.start(questions, system="Be <b>kind</b>", activity=lambda: "Learning.").visit()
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
    expect(page.locator("#waiting")).to_have_text("Learning.")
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
    page.route("**/api/write", lambda route: route.abort())
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("Not saved yet")).to_be_visible()
    page.reload()
    page.unroute("**/api/write")
    expect(reply).to_have_value(text)
    Desk(app.store).answer(page.locator("#question").get_attribute("data-ticket"), "skip")  # in another tab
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


def test_a_position_habit_shows_and_the_person_can_be_left_out(app):
    page = app.start().visit("lazy")
    for _ in range(8):
        press(page, "1")
        page.wait_for_timeout(320)
    page.get_by_role("tab", name="Quality").click()
    expect(page.locator("#people")).to_contain_text("favours card 1")
    page.get_by_role("combobox", name="Labeler").click()
    page.get_by_role("option", name="lazy").click()
    for button, count, note in [("Leave out", 0, "left out"), ("Take back in", 8, "favours")]:
        page.get_by_role("button", name=button).click()
        expect(page.locator("#people").get_by_text(note).last).to_contain_text(note)
        if count:
            expect(page.locator("#people")).not_to_contain_text("left out")
        assert len(app.winners()) == count


def test_anyone_can_halt_the_run(app):
    page = app.start().visit()
    cards(page)
    page.keyboard.press("f")
    page.keyboard.type("4 sad ones")
    page.get_by_role("button", name="Flag and halt").click()
    expect(page.get_by_text("halted by a (4 sad ones)")).to_be_visible()
    app.store.unhalt()
    expect(page.locator("#prompt")).to_have_text("p1")
    page.get_by_role("tab", name="Run").click()
    with page.expect_response(lambda response: "stop" in (response.request.post_data or "")):
        page.get_by_label("Something wrong").fill("stop")
        page.get_by_role("button", name="Halt the run", exact=True).click()
    assert (app.store.halt_reason(), app.winners()) == ("a (stop)", [])


@pytest.mark.parametrize(("width", "height"), [(1366, 650), (390, 800)])
def test_a_long_article_fits_a_laptop_and_a_phone(app, width, height):
    app.start(
        [Question(0, "Long article. " * 400, [f"A reply of common length, {n}. " * 2 for n in range(4)])]
    )
    page = app.visit(viewport={"width": width, "height": height}, color_scheme="dark")
    cards(page)
    expect(page.locator(".card").last).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#prompt").evaluate("e => e.scrollHeight - e.scrollTop - e.clientHeight") < 2


def test_no_card_hides_its_text(app):
    texts = ["\n" * 20 + "late", "a" + "\n" * 20 + "b", "line\n" * 12, ""]
    page = app.start([Question(0, "p", texts)]).visit(viewport={"width": 1366, "height": 650})
    assert sorted(cards(page)) == sorted(texts)
    assert page.locator(".card").evaluate_all("cards => cards.every(c => c.scrollHeight <= c.clientHeight)")
    assert page.locator(".card span", has_text="late").bounding_box()["height"] < 40


def test_signed_out_nobody_can_vote_or_read_and_signed_in_no_file_is_served(app):
    page = app.start(logins={"a": "secret"}).visit("a")
    for password in ("wrong", "secret"):
        page.get_by_label("Name").fill("A")
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Sign in").click()
    cards(page)
    vote = {"ticket": page.locator("#question").get_attribute("data-ticket"), "outcome": "pick", "card": 0}
    with httpx.Client(base_url=app.url, trust_env=False) as stranger:
        assert stranger.post("/api/answer", json=vote).status_code == 401
        assert stranger.post("/gradio_api/run/predict", json={"data": [], "fn_index": 0}).status_code == 401
        assert stranger.get("/api/screen").status_code == stranger.get("/config").status_code == 401
        for path in (f"/gradio_api/file={app.store.path}", "/labels.sqlite", "/static/..%2F..%2Froutes.py"):
            assert stranger.get(path).status_code == page.request.get(app.url + path).status == 404
        tries = [stranger.post("/login", data={"name": "a", "password": "x"}).status_code for _ in range(20)]
        assert tries == [401] * 19 + [429]
    assert page.request.post(f"{app.url}/api/name", data={"name": "b"}).status == 403
    assert app.winners() == []
    assert [press(page, "1")[0]] == app.winners()


def test_bad_requests_are_refused(app):
    with httpx.Client(base_url=app.start().url, trust_env=False) as client:
        vote = {
            "ticket": client.get("/api/screen").json()["question"]["ticket"],
            "outcome": "pick",
            "card": 0,
        }
        assert (
            client.post("/api/answer", json=vote, headers={"origin": "http://localhost:1"}).status_code == 403
        )
        assert client.post("/api/answer", json=vote, headers={"host": "other.test"}).status_code == 400
        assert client.post("/api/answer", json=vote | {"note": "x" * 300_000}).status_code == 413
        for change in ({"card": 4}, {"card": True}, {"ticket": "x"}, {"outcome": "best"}):
            assert client.post("/api/answer", json=vote | change).status_code == 422
        assert client.post("/api/name", json={"name": "=cmd()"}).status_code == 422
    assert app.winners() == []


def test_another_address_needs_logins_and_they_stay_out_of_the_run(make_run, tmp_path):
    with pytest.raises(PreftuneError, match=r"app\.logins"):
        People(make_run(labeler__kind="human", app__host="0.0.0.0"))
    (tmp_path / "logins").write_text("a:hunter2")
    run = make_run(app__host="0.0.0.0", app__logins=str(tmp_path / "logins"))
    assert People(run).logins == {"a": "hunter2"}
    assert not [file for file in run.folder.iterdir() if b"hunter2" in file.read_bytes()]


def test_a_person_labels_then_judges_blind_and_the_run_goes_on_by_itself(app, make_run):
    run = make_run(labeler__kind="human", labels__total=6, eval__comparisons=4, ppo__lr=0.01)
    command = [sys.executable, "-m", "preftune", "run", "smoke", "--dir", run.folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            app.url = next(line for line in process.stderr if "http://" in line).split()[-1]
            page, picked = app.visit(), []
            for turn in range(6):
                expect(page.locator("#question")).to_be_visible()
                picked.append(press(page, str(turn % 4 + 1))[turn % 4])
            expect(page.locator("#count")).to_contain_text("0 of 4 blind comparisons", timeout=90_000)
            expect(page.locator("#write:visible, .correct:visible")).to_have_count(0)
            page.get_by_role("tab", name="Run").click()
            expect(page.locator("#curves img")).to_be_visible()
            page.get_by_role("tab", name="Playground").click()
            page.get_by_placeholder("Type a prompt").fill("The door")
            page.keyboard.press("Enter")
            expect(page.get_by_label("Reward of π")).not_to_have_value("")
            float(page.get_by_label("Reward of π").input_value())
            page.get_by_role("tab", name="Label").click()
            for turn in range(4):
                expect(page.locator("#question")).to_be_visible()
                shown, prompt = cards(page, 2), page.locator("#prompt").text_content()
                sql = "SELECT candidates FROM questions WHERE purpose = 'compare' AND prompt = ?"
                stored = [json.loads(texts) for (texts,) in run.store.rows(sql, [prompt])]
                candidates = next(texts for texts in stored if sorted(texts) == sorted(shown))
                time.sleep(0.32)
                press(page, str(shown.index(candidates[1 if turn else 0]) + 1), 2)
            assert process.wait(90) == 0
        finally:
            process.kill()
    assert [pick.candidates[pick.best] for pick in Plan(run).picks] == picked
    result = json.loads((run.folder / "eval.json").read_text())
    assert (result["win_rate"], result["judge"]) == (0.75, "people")
