"""Who can do what in the app, and the app behind a proxy and in Firefox."""

import os
import shutil
import ssl
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import trustme
from browsing import cards, click, phase, press, sign_in, tab, ticket
from marionette_driver import By
from marionette_driver.marionette import Marionette
from playwright.sync_api import expect

from preftune.errors import PreftuneError
from preftune.runner.people import People

PREFIX = "/tools/taste"
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


def test_signed_out_nobody_can_vote_or_read_and_signed_in_no_file_is_served(app):
    page = app.start(logins="a").visit("a")
    for password in ("wrong", "secret"):
        sign_in(page, "A", password)
    cards(page)
    vote = {"ticket": ticket(page), "outcome": "pick", "card": 0}
    with httpx.Client(base_url=app.url, trust_env=False) as stranger:
        assert stranger.post("/api/answer", json=vote).status_code == 401
        assert stranger.post("/do/halt").status_code == stranger.get("/get/report").status_code == 401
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
    assert People(run).team.logins == {"a": "hunter2"}
    assert not [file for file in run.folder.glob("*.*") if b"hunter2" in file.read_bytes()]


def test_a_cookie_ends_with_its_session_even_after_a_restart(app):
    page = sign_in(app.start(logins="ab").visit(), "a")
    cards(page)
    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    click(page, "Sign out")
    expect(page.get_by_label("Password")).to_be_visible()
    app.server.close()
    app.start(logins="ab")
    assert httpx.get(f"{app.url}/api/screen", cookies=cookies, trust_env=False).status_code == 401


def test_a_pick_in_a_tab_from_before_another_sign_in_is_refused_and_signed_out_it_asks_to_sign_in(app):
    older = sign_in(app.start(logins="ab").visit(), "a")
    cards(older)
    older.route("**/api/now*", lambda route: route.abort())  # as a tab in the background, it learns nothing
    login = {"name": "b", "password": "secret"}
    older.request.post(f"{app.url}/login", form=login)
    press(older, "1")
    expect(older.locator("#problem")).to_contain_text("was for a, and you are now b")
    assert app.winners() == []
    press(older, "1")
    assert app.store.rows("SELECT labeler FROM usable") == [("b",)]
    cards(older)
    older.request.post(f"{app.url}/logout")
    older.keyboard.press("1")
    expect(older.get_by_label("Password")).to_be_visible()
    assert len(app.winners()) == 1


def test_only_the_owner_changes_the_run(app):
    app.host(logins="ab")
    owner, other = (sign_in(app.visit(), name) for name in "ab")
    press(other, "1")
    cards(other)
    other.keyboard.press("f")
    click(other, "Flag and halt the run")
    phase(owner, "halted")
    forms = {
        "unhalt": {},
        "leave-out": {"name": "a", "excluded": "true"},
        "lift-flag": {"question": "1"},
        "settings": {"seed": "1"},
        "restore": {"number": "1"},
        **{action: {} for action in ("go-on", "finish", "start", "import")},
    }
    assert {other.request.post(f"{app.url}/do/{name}", form=form).status for name, form in forms.items()} == {
        403
    }
    assert {other.request.get(f"{app.url}/get/{name}").status for name in ("model.zip", "answers.csv")} == {
        403
    }
    for title, content in [("Quality", "#flags"), ("Run", "#halt")]:
        tab(other, title)
        expect(other.locator(content)).to_be_visible()
        assert other.locator(".panel button:visible").all_inner_texts() == ["Halt the run"] * (title == "Run")
    tab(owner, "Quality")
    click(owner, "Lift the flag")
    expect(owner.locator("#flags")).to_be_hidden()
    tab(owner, "Run")
    click(owner, "Lift the halt")
    phase(other, "collecting")
    for key, value in [("labeler.function", "os:system"), ("model", "1"), ("seed", "x"), ("seed", "0.5")]:
        assert owner.request.post(f"{app.url}/do/settings", form={key: value}).status == 422


@contextmanager
def https_proxy(port):
    """As a web server's `proxy_pass`: it strips the prefix, keeps the Host header, and adds none."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            upstream = HTTPConnection("127.0.0.1", port)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream.request(self.command, self.path.removeprefix(PREFIX), body or None, dict(self.headers))
            with upstream.getresponse() as response:
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.read())
            upstream.close()

        do_POST = do_GET

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{proxy.server_port}{PREFIX}"
        finally:
            proxy.shutdown()


def test_behind_an_https_proxy_with_a_prefix_all_works_and_wrong_passwords_lock_out_nobody_else(app):
    app.url = app.stack.enter_context(https_proxy(app.start(logins="ab").port))
    page, wrong = app.visit(ignore_https_errors=True), {"name": "b", "password": "x"}
    assert [page.request.post(f"{app.url}/login", form=wrong).status for _ in range(21)][-2:] == [401, 429]
    assert [press(sign_in(page, "a"), "1")[0]] == app.winners()
    tab(page, "Run")
    page.get_by_text("Answers in and out").click()
    with page.expect_download() as download:
        page.get_by_text("Download the answers").click()
    assert "p0" in download.value.path().read_text()
    click(page, "Sign out")
    expect(page.get_by_label("Password")).to_be_visible()
    strays = {url for url in app.requests if url.startswith("http") and not url.startswith(f"{app.url}/")}
    assert not [url for url in strays if not url.endswith(("manifest.json", "favicon.ico"))]


@pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")
def test_a_person_picks_writes_and_changes_an_answer_in_firefox(app, tmp_path):
    """Playwright drives only its own build of Firefox, so this uses Mozilla's driver."""
    firefox = Marionette(
        bin=os.path.realpath(FIREFOX), port=0, headless=True, gecko_log=str(tmp_path / "log")
    )
    app.stack.callback(firefox.cleanup)
    firefox.start_session()
    firefox.timeout.implicit = 60

    def find(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector)

    def card(number):
        return find(f"#screen:not([aria-busy]) .card[data-card='{number}']:not(.chosen) span")

    firefox.navigate(app.start().url)
    first = card(1).text
    find("body").send_keys("2")
    find("#count progress[value='1']")
    card(0)
    find("body").send_keys("w")
    find("#reply").send_keys("mine")
    find("#save").click()
    find("#count progress[value='2']")
    assert app.winners() == [first, "mine"]
    find("[role=tab]:nth-of-type(2)").click()
    find(".past:last-of-type [value='3']").click()
    find(".past:last-of-type [value='3'][aria-pressed=true]")
    assert app.winners()[0] == "mine" and app.winners()[1] not in (first, "mine")
