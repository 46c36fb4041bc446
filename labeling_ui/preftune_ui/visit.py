"""Who is calling, and about which run. Routes ask for the kind of visit that they need."""

import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, HTTPException, Request

from preftune_ui.project import Project, Site
from preftune_ui.sessions import is_owner


@dataclass
class Visit:
    site: Site
    name: str
    is_owner: bool
    chosen: Project | None

    @property
    def project(self) -> Project:
        if not self.chosen:
            raise HTTPException(404, "there is no such run")
        return self.chosen

    @property
    def page_id(self) -> str:
        return self.chosen.id if self.chosen else "home"


def _anyone(request: Request, run: str = "", x_page: Annotated[str, Header()] = "") -> Visit:
    site: Site = request.app.state.site
    site.visited = time.monotonic()
    visit = Visit(site, request.session["name"], is_owner(request, site.team), site.project(run))
    if x_page not in ("", visit.page_id):
        raise HTTPException(410, "this page is from another run")
    return visit


Anyone = Annotated[Visit, Depends(_anyone)]


def _owner(visit: Anyone) -> Visit:
    if not visit.is_owner:
        raise HTTPException(403, "only the owner may do that")
    return visit


Owner = Annotated[Visit, Depends(_owner)]
