"""The whole job in the browser, on tiny models."""

import csv
import io
import signal
import threading
import zipfile

import pytest
from browsing import PHONE, cards, click, phase, prefer, press, tab, undo
from playwright.sync_api import expect

from preftune import Run
from preftune.data.prompt_sources import SHIPPED
from preftune.errors import PreftuneError
from preftune.run.plan import Plan
from preftune.runner import people, steps
from preftune.runner.app.shelf import KINDS, Shelf
from preftune.runner.app.worker import Worker
from preftune.stages import ppo
from preftune.tuning.health import Health
from preftune_ui.project import Order


@pytest.fixture(autouse=True)
def no_wait_for_undo(monkeypatch):
    monkeypatch.setattr(people, "UNDO_SECONDS", 0)


def pick(page, times, count=4):
    return [press(page, str(turn % count + 1), count)[turn % count] for turn in range(times)]


def results(page):
    click(page, "See the results")
    return page.locator("#verdict")


def test_a_chat_model_with_lora_from_pasted_prompts_to_a_download(app, tiny_chat, tiny_encoder, tmp_path):
    small = {"model": tiny_chat, "reward.encoder": tiny_encoder, "sampling.max_tokens": 8, "lora.rank": 2}
    small |= {
        "warm_start.after": 2,
        "ppo.episodes": 32,
        "eval.prompts": 4,
        "eval.comparisons": 2,
        "device": "cpu",
    }
    command = ["app", tmp_path / "runs", *(f"--set={key}={value}" for key, value in small.items())]
    with app.command(*command):
        page = app.visit()
        page.get_by_label("Name", exact=True).fill("my shop")
        page.get_by_label("Prompts, one a line").fill("\n".join(f"Order {n} is late." for n in range(30)))
        page.get_by_label("Your taste").fill("Be brief.")
        page.get_by_label("Answers that you will give").fill("5")
        click(page, "Show samples")
        expect(page.locator("#preview")).to_contain_text("this machine works for roughly")
        expect(page.locator("#preview .box")).to_have_count(16)
        click(page, "Begin")
        cards(page)
        page.keyboard.press("w")
        page.keyboard.type("Sorry.")
        press(page, "Control+Enter")
    with app.command(*command, "--port", app.url.rpartition(":")[2]) as process:  # after a kill -9
        picked = pick(page, 4)
        pick(page, 2, count=2)
        expect(results(page)).to_contain_text("From 2 comparisons")
        with page.expect_download() as download:
            page.get_by_text("Download the model").click()
        page.get_by_text("All runs").click()
        expect(page.locator("#runs a")).to_have_text("my shopfinished")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    run, archive = Run(tmp_path / "runs" / "my shop"), zipfile.ZipFile(download.value.path())
    assert [each.candidates[each.best] for each in Plan(run).picks] == ["Sorry.", *picked]
    assert archive.read("policy/model.safetensors") == (run.folder / "policy/model.safetensors").read_bytes()
    assert b"Be brief." in archive.read("policy/chat_template.jinja")
    assert (run.folder / "adapter").is_dir()


def test_run_stays_up_and_its_report_follows_an_undone_last_comparison(app, make_run):
    run = make_run(labeler__kind="human", labels__total=4, eval__comparisons=4, ppo__lr=0.01)
    with app.command("run", "smoke", "--dir", run.folder) as process:
        picked = pick(page := app.visit(**PHONE), 4)
        for _ in range(4):
            prefer(page, run.store, tuned=True)
        undo(page)
        prefer(page, run.store, tuned=False)
        last = run.store.value("SELECT ticket FROM usable ORDER BY id DESC")
        expect(results(page)).to_contain_text("won 75%")
        expect(page.locator("#curves img")).to_be_visible()
        assert "too late to undo" in page.request.post(f"{app.url}/api/undo", data={"ticket": last}).text()
        click(page, "Try it")
        page.get_by_placeholder("Type a prompt").fill("The door opened. " * 200)
        page.keyboard.press("Enter")
        expect(page.locator("#trial meter")).to_have_count(2)
        expect(page.locator("#trial")).to_contain_text("too long, and lost its start")
        page.goto(f"{app.url}/get/report")
        overflowing = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth).length"
        assert page.locator("td, th").evaluate_all(overflowing) == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    assert [each.candidates[each.best] for each in Plan(run).picks] == picked
    assert (run.status().phase.name, run.status().eval.win_rate) == ("finished", 0.75)


def test_from_the_results_label_more_change_an_answer_and_go_back(app):
    page = app.host(eval__comparisons=5).visit()
    pick(page, 4)
    for _ in range(5):
        prefer(page, app.store, tuned=False)
    expect(results(page)).to_contain_text("It made the model worse")
    click(page, "Label 2 more")
    pick(page, 2)
    for key in "aaa12":
        press(page, key, 2)
    expect(results(page)).to_contain_text("Neither model is good enough")
    expect(page.locator("#verdict")).to_contain_text("In 3 of the 5 both replies were bad")
    tab(page, "Answers")
    page.locator(".past .box[aria-pressed=false]").first.click()
    tab(page, "Run")
    expect(page.locator("#verdict")).to_contain_text("have changed since")
    expect(page.get_by_role("button", name="Tune again", exact=True)).to_be_visible()
    click(page, "Go back to it")
    expect(page.locator("#verdict")).to_contain_text("It made the model worse")
    assert [version.is_current for version in app.room.open().versions()] == [True, False]


def test_round_2_has_no_leftovers_and_can_be_finished_now(app, monkeypatch):
    monkeypatch.setattr(people, "READING_SECONDS", 0)
    idle = app.host(labels__total=8, labels__rounds=2).visit("idle")
    cards(idle)
    first_origin = app.desk.task.origin
    pick(page := app.visit(), 6)
    expect(page.locator("#phase")).to_contain_text("round 2 of 2")
    for each in (page, idle):
        expect(each.locator("#count")).to_contain_text("6 of 8")
        cards(each)
        sql = "SELECT origin FROM questions JOIN answers ON question = questions.id WHERE ticket = ?"
        origin = app.store.value(sql, [each.locator("#question").get_attribute("data-ticket")])
        assert origin == app.desk.task.origin != first_origin
    idle.close()
    tab(page, "Run")
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Finish now")
    phase(page, "comparing")
    assert [version.tuning.episodes for version in app.room.open().versions()] == [32]


def test_training_shows_its_progress_holds_the_answers_and_outlives_a_failure_and_a_halt(app, monkeypatch):
    may_step, failures, check = threading.Semaphore(0), ["the card caught fire"], ppo.Checker.check_if_due

    def held(checker):
        if failures:
            raise PreftuneError(failures.pop())
        may_step.acquire(timeout=60)
        check(checker)

    monkeypatch.setattr(ppo.Checker, "check_if_due", held)
    monkeypatch.setattr(steps, "STEP_SECONDS", 0)
    pick(page := app.host(ppo__episodes=128).visit(), 4)
    expect(page.locator("#phase")).to_contain_text("Failed the card caught fire")
    tab(page, "Run")
    click(page, "Try again")
    may_step.release(2)
    expect(page.locator("#phase")).to_contain_text("Tuning, 50% · about")
    last = app.store.value("SELECT ticket FROM usable ORDER BY id DESC")
    assert page.request.post(f"{app.url}/api/undo", data={"ticket": last}).status == 422
    assert (
        page.request.post(f"{app.url}/do/change-answer", form={"ticket": last, "choice": "1"}).status == 409
    )
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Halt the run")
    phase(page, "halted")
    may_step.release(2)
    expect(page.locator("#curves")).to_be_visible()
    app.wait_until_idle()
    click(page, "Lift the halt")
    phase(page, "comparing")
    assert (len(app.winners()), app.room.open().versions()[0].tuning.episodes) == (4, 128)


def test_a_rollback_to_the_start_is_said_plainly_and_nobody_compares(app, monkeypatch):
    monkeypatch.setattr(Health, "_text_symptom", lambda *given: "replies loop")
    pick(page := app.host().visit(), 4)
    expect(results(page)).to_contain_text("undone, so the model is the untuned one")
    expect(page.locator("#verdict")).not_to_contain_text("%")
    assert app.store.value("SELECT count(*) FROM questions WHERE purpose = 'compare'") == 0


def test_questions_go_out_for_labeling_elsewhere_and_are_not_asked_again(app):
    page = app.host(labels__total=20).visit()
    cards(page)
    tab(page, "Run")
    page.get_by_text("Answers in and out").click()
    with page.expect_download() as download:
        page.get_by_text("Download the unanswered questions").click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    rows[1]["best"], sheet = "2", io.StringIO()
    csv.writer(sheet).writerows([rows[0].keys(), *(row.values() for row in rows)])
    upload = {"name": "../../back.csv", "mimeType": "text/csv", "buffer": sheet.getvalue().encode()}
    page.get_by_label("Answers from elsewhere").set_input_files(upload)
    click(page, "Import")
    expect(page.locator("#said")).to_contain_text("Kept 1 answers")
    (imported,) = Plan(app.room.open()).imported
    assert imported.candidates[imported.best] == rows[1]["candidate_2"].removeprefix("'")
    assert imported.prompt not in [q.prompt for q in app.store.open_questions(app.desk.task.origin).values()]
    tab(page, "Label")
    expect(page.locator("#count")).to_have_text("0 of 19")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"model": name}, "on the Hugging Face Hub")
            for name in ("/etc", "../x", "~/m", "near/model", "near")
        ),
        *(({"name": name}, "a run's name") for name in ("../out", "/tmp/x", ".hidden", "a/b")),
        ({"name": "notes"}, "is taken"),
        ({"kind": "mine.toml"}, "choose a kind"),
    ],
)
def test_nothing_that_a_page_sends_names_a_path(tmp_path, monkeypatch, change, message):
    for folder in ("near/model", "runs/notes"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    order = Order("run", next(iter(KINDS)), "", "Kind.", 10, SHIPPED["story-openings"], "")
    with pytest.raises(PreftuneError, match=message):
        Shelf(tmp_path / "runs", Worker(), {}).start(order._replace(**change))
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["notes"]
