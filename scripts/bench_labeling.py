"""The labeling app under load, and its delay in a browser.

    python scripts/bench_labeling.py

Both parts run `preftune label` as a user does, on runs in a temporary folder.
"""

import argparse
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import httpx
from playwright.sync_api import Page, sync_playwright

from preftune import Run
from preftune.labels.store import PEOPLE, Question
from preftune.run.plan import Plan
from preftune.runner.steps import Runner

PREFTUNE = [sys.executable, "-m", "preftune"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PATIENCE_SECONDS = 120
# From the key event to the end of the frame that draws the next question.
STOPWATCH = """() => {
  window.delays = [];
  document.addEventListener("keydown", (event) => { window.pressedAt = event.timeStamp; }, true);
  const note = () => delays.push(performance.now() - pressedAt);
  const isQuestion = (change) => [...change.addedNodes].some((node) => node.id === "question");
  new MutationObserver((changes) => changes.some(isQuestion) && requestAnimationFrame(() => setTimeout(note)))
    .observe(document.querySelector("#screen"), { childList: true });
}"""


def make_run(folder: Path, recipe: str, total: int, questions: int = 0, answered: int = 0) -> Run:
    """With made-up questions already stored, the first `answered` of them with a made-up pick."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run = Run.create(recipe, folder, {"labeler.kind": "human", "labels.total": total, "app.port": port})
    if questions:
        with (runner := Runner(run)).working():
            runner.prompts()
        prompts = run.prompts.train
        made = (
            Question(n, prompts[n % len(prompts)], [f" Reply {letter} to question {n}." for letter in "abcd"])
            for n in range(questions)
        )
        run.store.add_questions(Plan(run).origin, "train", made)
        with run.store.transaction():
            run.store.rows(
                "INSERT INTO answers (question, pool, labeler, labeler_kind, ticket, shown_order, shown_at)"
                " SELECT id, ?, 'solo', 'human', id, '[0,1,2,3]', id FROM questions LIMIT ?",
                [PEOPLE, answered],
            )
            run.store.rows("UPDATE answers SET outcome = 'pick', best = 0, answered_at = id + 1, seconds = 1")
    return run


@contextmanager
def served(run: Run) -> Iterator[None]:
    """Ends with kill -9."""
    with subprocess.Popen([*PREFTUNE, "label", str(run.folder)], stderr=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            server.kill()


def connect(run: Run) -> httpx.Client:
    return httpx.Client(base_url=f"http://127.0.0.1:{run.config.app.port}", trust_env=False, timeout=60)


def insist(client: httpx.Client, path: str, body: object = None) -> Any:
    """As the page does: send the same request again until the server answers."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return client.request("POST" if body else "GET", path, json=body).raise_for_status().json()
        except httpx.TransportError:
            time.sleep(0.1)
    raise TimeoutError(f"no answer to {path}")


def vote(run: Run, name: str, count: int) -> list[tuple[str, str, float]]:
    """Each vote's labeler, chosen text and seconds. One in ten is sent twice."""
    rng, votes = random.Random(name), []
    with connect(run) as client:
        screen = insist(client, "/api/name", {"name": name})
        for _ in range(count):
            while not screen["question"]:
                screen = insist(client, "/api/screen")
            question, card, start = screen["question"], rng.randrange(4), time.perf_counter()
            answer = {"ticket": question["ticket"], "outcome": "pick", "card": card}
            screen = insist(client, "/api/answer", answer)
            votes.append((name, question["cards"][card], time.perf_counter() - start))
            if rng.random() < 0.1:
                insist(client, "/api/answer", answer)
    return votes


def load_test(folder: Path, clients: int, picks: int) -> dict[str, Any]:
    run = make_run(folder, "smoke", picks, questions=picks + 100)
    with ThreadPoolExecutor(clients + 1) as pool:
        voters = [pool.submit(vote, run, f"client-{n}", picks // clients) for n in range(clients)]

        def wait_for(count: int) -> None:
            while run.store.count_picks(PEOPLE) < count and not any(voter.done() for voter in voters):
                time.sleep(0.01)

        def train() -> int:
            wait_for(50)
            trained = 0
            while not all(voter.done() for voter in voters):
                subprocess.run([*PREFTUNE, "reward", str(folder)], check=True, capture_output=True)
                trained += 1
            return trained

        trainer = pool.submit(train)
        for share in (1, 2):
            with served(run):
                wait_for(picks * share // 3)
        with served(run):
            votes = [entry for voter in voters for entry in voter.result()]
    rows = run.store.rows(
        "SELECT labeler, candidates, best, question FROM usable JOIN questions ON questions.id = question"
    )
    stored = Counter((name, json.loads(texts)[best]) for name, texts, best, _ in rows)
    sent = Counter((name, text) for name, text, _ in votes)
    return {
        "stored": stored.total(),
        "lost": (sent - stored).total(),
        "doubled": (stored - sent).total() + len(rows) - len({row[3] for row in rows}),
        "kills": 2,
        "reward_trainings": trainer.result(),
        **spread([1000 * seconds for _, _, seconds in votes]),
    }


@contextmanager
def training(folder: Path) -> Iterator[None]:
    """The quickstart's PPO, on all cores, from its first batch on."""
    command = [*PREFTUNE, "run", "quickstart", "--dir", str(folder), "--set", "labels.total=16"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as trainer:
        try:
            while not (folder / "metrics.jsonl").exists() and trainer.poll() is None:
                time.sleep(0.5)
            yield
            assert trainer.poll() is None, "training ended too soon"
        finally:
            trainer.kill()


def latency(page: Page, run: Run, presses: int, pause: float) -> dict[str, Any]:
    start = time.perf_counter()
    with served(run), connect(run) as client:
        insist(client, "/api/screen")
        page.goto(f"{client.base_url}/?name=solo")
        page.locator(".card").first.wait_for()
        first_card = time.perf_counter() - start
        page.evaluate(STOPWATCH)
        for press in range(presses):
            time.sleep(pause)
            page.keyboard.press(str(press % 4 + 1))
            page.wait_for_function(f"delays.length > {press}")
        return {"first_card_seconds": round(first_card, 1), **spread(page.evaluate("delays"))}


def spread(milliseconds: list[float]) -> dict[str, int]:
    return {"median_ms": round(median(milliseconds)), "p95_ms": round(quantiles(milliseconds, n=20)[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--picks", type=int, default=2000)
    parser.add_argument("--stored", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        print("load:", load := load_test(Path(scratch, "load"), options.clients, options.picks), flush=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        stored = options.stored
        for name, questions, answered, pause in [
            ("fresh, sampling meanwhile", 0, 0, 1.0),
            ("prepared", 300, 0, 0.4),
            ("prepared, beside PPO", 300, 0, 0.4),
            (f"{stored} questions, all but 1000 answered", stored, stored - 1000, 0.4),
        ]:
            run = make_run(Path(scratch, name), "quickstart", max(256, questions), questions, answered)
            with (
                browser.new_context() as context,
                training(Path(scratch, "ppo")) if "PPO" in name else nullcontext(),
            ):
                print(f"{name}:", latency(context.new_page(), run, 60, pause), flush=True)
    sys.exit(bool(load["lost"] or load["doubled"]))


if __name__ == "__main__":
    main()
