"""A real server and a real browser, for the app's tests."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from playwright.sync_api import expect

from preftune.labels.desk import Task
from preftune.labels.store import PEOPLE, Question
from preftune.runner.app.address import read_team
from preftune.runner.app.controls import hosted
from preftune.runner.app.room import Room, make_desk
from preftune.runner.app.worker import Worker
from preftune.runner.commands import run_all
from preftune_ui.project import Site
from preftune_ui.server import build_app, serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}
expect.set_options(timeout=60_000)


class App:
    def __init__(self, make_run, folder, browser, stack):
        self.make_run, self.folder, self.browser, self.stack = make_run, folder, browser, stack
        self.port, self.requests, self.server = 0, [], stack.enter_context(ExitStack())

    def start(self, questions=None, logins="", wanted=1, total=100, name="run", **settings):
        """With made-up questions, and nothing at work."""
        run = self._make(name, logins, {"labeler__instruction": "Pick <i>one</i>"} | settings)
        numbered = [Question(n, f"p{n}", [f"{n}{x}" for x in "abcd"], wanted=wanted) for n in range(40)]
        run.store.add_questions("o", "train", questions or numbered)
        self.desk = make_desk(run)
        self.desk.task = Task("o", PEOPLE, total, run.config.labeler.wording)
        return self._serve(Room(run, self.desk))

    def host(self, logins="", **settings):
        """A whole run of tiny models, as `preftune run` serves it."""
        small = {"labels__total": 4, "eval__comparisons": 2, "ppo__lr": 0.01}
        worker, stop = Worker(), threading.Event()
        room = hosted(self._make("run", logins, small | settings), worker)
        self.desk = room.desk

        def work():
            while not stop.is_set():
                worker.step()

        worker.submit(room, run_all)
        (thread := threading.Thread(target=work, daemon=True)).start()
        for ending in (thread.join, room.run.pause.set, stop.set):
            self.stack.callback(ending)
        return self._serve(room)

    def _make(self, name, logins, settings):
        if logins:
            (path := self.folder / "logins").write_text("".join(f"{each}:secret\n" for each in logins))
            settings |= {"app__logins": str(path), "app__owner": logins[0]}
        self.run = self.make_run(name, labeler__kind="human", **settings)
        self.store = self.run.store
        return self.run

    def _serve(self, room):
        self.room, site = room, Site(read_team(room.config.app, room.folder), lambda name: room)
        listener = self.server.enter_context(socket.create_server(("127.0.0.1", self.port)))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.server.enter_context(serving(build_app(site), listener))
        return self

    @contextmanager
    def command(self, *arguments):
        command = [sys.executable, "-m", "preftune", *map(str, arguments)]
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
            try:
                self.url = next(line for line in process.stderr if "http://" in line).split()[-1]
                yield process
            finally:
                process.kill()

    def visit(self, name="a", **options):
        page = self.stack.enter_context(self.browser.new_context(**options)).new_page()
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(f"{self.url}/?name={name}")
        return page

    def wait_until_idle(self):
        deadline = time.monotonic() + 60
        while self.room.now().is_working:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def winners(self):
        return [pick.candidates[pick.best] for pick in self.store.picks(PEOPLE)]


def sign_in(page, name, password="secret"):
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Password").fill(password)
    click(page, "Sign in")
    return page


def click(page, title):
    page.get_by_role("button", name=title, exact=True).click()


def tab(page, title):
    page.get_by_role("tab", name=title).click()


def phase(page, name):
    expect(page.locator("#phase")).to_have_attribute("data-phase", name)


def ticket(page):
    return page.locator("#question").get_attribute("data-ticket")


def cards(page, count=4):
    """Once they take an answer."""
    expect(page.locator("#screen:not([aria-busy]) .card")).to_have_count(count)
    return page.locator(".card span").all_text_contents()


def press(page, key, count=4):
    """Returns the cards that were on screen, once they have gone."""
    shown, before = cards(page, count), ticket(page)
    page.keyboard.press(key)
    expect(page.locator(f'#question[data-ticket="{before}"]')).to_have_count(0)
    return shown


def undo(page):
    expect(page.locator("#screen[aria-busy]")).to_have_count(0)
    page.keyboard.press("u")
    expect(page.locator("#saved")).to_have_text("Undone")


def prefer(page, store, tuned):
    """In a blind comparison."""
    cards(page, 2)
    order = json.loads(store.value("SELECT shown_order FROM answers WHERE ticket = ?", [ticket(page)]))
    press(page, str(order.index(tuned) + 1), 2)
