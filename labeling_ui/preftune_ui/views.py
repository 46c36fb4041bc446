"""What the tabs show, as pieces of HTML, and the files that they offer."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from zipstream import ZipStream

from preftune.config import flatten
from preftune.labels import quality, review
from preftune.labels.store import Store
from preftune_ui.actions import SETTINGS
from preftune_ui.rendering import page
from preftune_ui.visit import Anyone, Owner

router = APIRouter()


@router.get("/view/home")
def home(visit: Anyone) -> Response:
    return page("home", visit=visit, home=visit.site.home)


@router.get("/view/answers")
def answers(visit: Anyone, number: Annotated[int, Query(alias="page", ge=0, le=10**9)] = 0) -> Response:
    project = visit.project
    return page(
        "answers",
        config=project.config,
        now=project.now(),
        answers=review.past_answers(project.desk, visit.name, number),
        count=review.count_past(project.desk, visit.name),
        page=number,
        size=review.PAGE,
    )


@router.get("/view/quality")
def people(visit: Anyone) -> Response:
    project = visit.project
    store = Store(project.desk.store.path)  # a connection of its own, so that it never delays a vote
    return page(
        "quality",
        config=project.config,
        may_act=visit.is_owner and not project.now().uses_answers,
        people=quality.people(store),
        agreement=quality.agreement(store),
        flags=quality.flags(store),
    )


@router.get("/view/run")
def run(visit: Anyone) -> Response:
    project = visit.project
    settings, task = flatten(project.config.model_dump()), project.desk.task
    return page(
        "run",
        visit=visit,
        config=project.config,
        now=project.now(),
        offers=project.controls.offers() if project.controls and visit.is_owner else set(),
        curves=project.curves(),
        has_questions=task and not task.is_comparison and project.desk.store.open_questions(task.origin, 1),
        settings=[(key, title, settings[key]) for key, title in SETTINGS.items()],
        **project.overview()._asdict(),
    )


@router.get("/view/playground")
def playground(visit: Anyone) -> Response:
    return page("playground")


@router.get("/get/report")
def report(visit: Anyone) -> Response:
    return HTMLResponse(_existing(visit.project.folder / "report.html").read_bytes())


@router.get("/get/model.zip")
def model(visit: Owner) -> Response:
    archive = ZipStream.from_path(_existing(visit.project.folder / "policy"))
    headers = {"Content-Length": str(len(archive))} | _attachment("model.zip")
    return StreamingResponse(archive, media_type="application/zip", headers=headers)


@router.get("/get/{kind}.csv")
def table(visit: Owner, kind: Literal["answers", "questions"]) -> Response:
    with TemporaryDirectory() as scratch:
        visit.project.export(path := Path(scratch, f"{kind}.csv"), questions=kind == "questions")
        return Response(path.read_bytes(), media_type="text/csv", headers=_attachment(path.name))


def _existing(path: Path) -> Path:
    if not path.exists():
        raise HTTPException(404, f"the run has no {path.name} yet")
    return path


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}
