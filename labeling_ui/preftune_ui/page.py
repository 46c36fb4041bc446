"""The Gradio page: a banner, and tabs whose scripts fill them from the routes.

It has no Gradio events, so no connection stays open, and every tab outlives a restart of the server.
"""

from pathlib import Path

import gradio as gr

from preftune_ui.rendering import render

STATIC = Path(__file__).parent / "static"
PANELS = ("Answers", "Quality", "Run", "Playground")


def build_page() -> gr.Blocks:
    with gr.Blocks(title="preftune", analytics_enabled=False, fill_width=True) as page:
        _part(render("frame"), "banner")
        _panel("home")
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Label"):
                _part(render("cards"), "cards")
            for title in PANELS:
                with gr.Tab(title):
                    _panel(title.lower())
    return page


def theme() -> gr.themes.Base:
    """Fonts that the person's system has: Gradio's default ones come from another host."""
    return gr.themes.Default(
        primary_hue="indigo",
        neutral_hue="slate",
        font=[gr.themes.Font("system-ui"), gr.themes.Font("sans-serif")],
        font_mono=[gr.themes.Font("ui-monospace"), gr.themes.Font("monospace")],
    )


def _panel(view: str) -> None:
    _part(f'<div class="ours panel" id="{view}-panel" data-view="{view}"></div>', "panel")


def _part(html: str, script: str) -> None:
    load = f"import(new URL('ui/{script}.js', location.href)).then((script) => script.mount(element))"
    gr.HTML(html_template=html, js_on_load=load, apply_default_css=False, padding=False)
