"""The Gradio page: the cards, and tabs for quality, the run and the playground.

People's and models' text goes only into text boxes and plain table cells, never into HTML or Markdown.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from preftune.labels import quality
from preftune.labels.store import Store
from preftune_ui.api import MAX_NOTE
from preftune_ui.project import Attempt, Project

STATIC = Path(__file__).parent / "static"
REFRESH_SECONDS = 3
PEOPLE_COLUMNS = [
    "Labeler",
    "Picks",
    "Written",
    "Passed",
    "Seconds each",
    "Picks by card",
    "Known answers",
    "Note",
]
# Without the queue, no connection stays open, and the server can stop at once.
EVENT: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "undocumented"}


def build_page(project: Project) -> gr.Blocks:
    with gr.Blocks(title="preftune", analytics_enabled=False, fill_width=True) as page:
        with gr.Tab("Label") as label_tab:
            gr.HTML(
                html_template=(STATIC / "cards.html").read_text("utf-8"),
                js_on_load="".join((STATIC / name).read_text("utf-8") for name in ("cards.js", "editor.js")),
                apply_default_css=False,
            )
        with gr.Tab("Quality") as quality_tab:
            _quality(quality_tab, project.desk.store.path)
        timer = gr.Timer(REFRESH_SECONDS, active=False)
        with gr.Tab("Run") as run_tab:
            _run([run_tab.select, timer.tick], project)
        with gr.Tab("Playground") as playground_tab:
            _playground(project)
        run_tab.select(lambda: gr.Timer(active=True), None, timer, **EVENT)
        leaving = [label_tab.select, quality_tab.select, playground_tab.select]
        gr.on(leaving, lambda: gr.Timer(active=False), None, timer, **EVENT)
    return page


def theme() -> gr.themes.Base:
    """Fonts that the person's system has: Gradio's default ones come from another host."""
    return gr.themes.Default(
        primary_hue="indigo",
        neutral_hue="slate",
        font=[gr.themes.Font("system-ui"), gr.themes.Font("sans-serif")],
        font_mono=[gr.themes.Font("ui-monospace"), gr.themes.Font("monospace")],
    )


def _quality(tab: gr.Tab, path: Path) -> None:
    store = Store(path)  # a connection of its own, so that a long report never delays a vote
    table = gr.Dataframe(headers=PEOPLE_COLUMNS, datatype="str", interactive=False, elem_id="people")
    agreement = gr.Textbox(label="Agreement", interactive=False)
    with gr.Row(equal_height=True):
        person = gr.Dropdown(label="Labeler", info="Picks that are left out stay stored.", scale=2)
        with gr.Column():
            leave_out, take_in = gr.Button("Leave out of training"), gr.Button("Take back in")
    flags = gr.Textbox(label="Flagged questions", interactive=False, max_lines=20)

    def report() -> tuple[Any, ...]:
        people = quality.people(store)
        return (
            [_person_row(person) for person in people],
            _describe_agreement(quality.agreement(store)),
            gr.Dropdown(choices=[person.name for person in people]),
            "\n\n".join(map(_describe_flag, quality.flags(store))) or "None.",
        )

    def setter(excluded: bool) -> Callable[[str | None], tuple[Any, ...]]:
        def change(name: str | None) -> tuple[Any, ...]:
            if name:
                store.set_excluded(name, excluded)
            return report()

        return change

    outputs = [table, agreement, person, flags]
    tab.select(report, None, outputs, **EVENT)
    # Unchecked, because a restarted server no longer knows which choices it offered.
    leave_out.click(setter(True), person, outputs, preprocess=False, **EVENT)
    take_in.click(setter(False), person, outputs, preprocess=False, **EVENT)


def _person_row(person: quality.Person) -> list[str]:
    notes = ["left out"] * person.excluded
    if person.habit is not None:
        notes.append(f"favours card {person.habit + 1}")
    return [
        person.name,
        str(person.picks),
        str(person.written),
        str(person.passed),
        f"{person.median_seconds:.1f}",
        " ".join(f"{share:.0%}" for share in person.card_shares),
        f"{person.known_right} of {person.known_asked} right" if person.known_asked else "",
        ", ".join(notes),
    ]


def _describe_agreement(agreement: quality.Agreement | None) -> str:
    if agreement is None:
        return "No question has picks from two people yet (see labels.overlap_share)."
    alpha = "undefined" if agreement.alpha is None else f"{agreement.alpha:.2f}"
    return (
        f"On {agreement.questions} shared questions, two people agree {agreement.observed:.0%} of the time; "
        f"chance is {agreement.chance:.0%}. Krippendorff's α is {alpha} (0 is chance, 1 is perfect)."
    )


def _describe_flag(flag: quality.Flag) -> str:
    return "\n".join([f"{flag.labeler}: {flag.note}", flag.prompt, *(f"•{text}" for text in flag.candidates)])


def _run(triggers: list[Any], project: Project) -> None:
    status = gr.Textbox(label=project.name, interactive=False, lines=6, elem_id="status")
    curves = gr.HTML(elem_id="curves")
    with gr.Row(equal_height=True):
        reason = gr.Textbox(label="Something wrong? Say what", max_length=MAX_NOTE, scale=3)
        halt = gr.Button("Halt the run", variant="stop")

    def report() -> tuple[str, str]:
        image = project.curves()
        return project.status(), f'<img src="{image}" alt="Training curves">' if image else ""

    def halt_run(note: str | None, request: gr.Request) -> tuple[str, str]:
        project.desk.store.halt(request.username, (note or "")[:MAX_NOTE])
        return report()

    gr.on(triggers, report, None, [status, curves], **EVENT)
    halt.click(halt_run, reason, [status, curves], **EVENT)


def _playground(project: Project) -> None:
    prompt = gr.Textbox(label="Prompt", placeholder="Type a prompt and press Enter", submit_btn="Sample")
    boxes = []
    with gr.Row():
        for title in ("Untuned model ρ", "Tuned model π"):
            with gr.Column():
                boxes.append(gr.Textbox(label=title, interactive=False, lines=5))
                boxes.append(gr.Textbox(label=f"Reward of {title[-1]}", interactive=False))

    def cells(attempt: Attempt | None) -> tuple[str, str]:
        if attempt is None:
            return "", "There is no tuned model yet."
        return attempt.text, "No reward model yet." if attempt.reward is None else f"{attempt.reward:+.2f}"

    def sample(text: str | None) -> list[str]:
        if not text or not text.strip():
            return [""] * len(boxes)
        return [cell for attempt in project.try_prompt(text) for cell in cells(attempt)]

    prompt.submit(sample, prompt, boxes, **EVENT | {"show_progress": "minimal"})
