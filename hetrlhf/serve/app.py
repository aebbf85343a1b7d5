"""The routes."""

from contextlib import nullcontext
from importlib.resources import files
from typing import Annotated, Any

import jinja2
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from hetrlhf.api.opening import check_alpha_and_level
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.runs.history import Profile
from hetrlhf.serve import openrlhf, schemas
from hetrlhf.serve.access import Access, guarded
from hetrlhf.serve.labelling import Labelling
from hetrlhf.serve.rewards import Rewards

_FILES = files("hetrlhf.serve") / "templates"
_PAGES = {"label": "label.html", "label.js": "label.js", "style.css": "style.css"}
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}


async def _key(
    given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    return given.credentials if given else ""


Key = Annotated[str, Depends(_key)]


def make_app(access: Access, rewards: Rewards | None, labelling: Labelling | None) -> FastAPI:
    # FastAPI's own page of docs loads its scripts from another site.
    app = FastAPI(title="hetrlhf", docs_url=None, redoc_url=None)
    app.middleware("http")(guarded)
    app.exception_handler(InputError)(lambda _, error: JSONResponse({"detail": str(error)}, 400))
    app.exception_handler(RequestValidationError)(_invalid)
    _add_scoring(app, access, rewards)
    _add_people(app, access, rewards, labelling)
    _add_pages(app)
    return app


def _invalid(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own reply would repeat the input, which may be huge or not even text."""
    first = error.errors()[0]
    return JSONResponse({"detail": f"{'.'.join(map(str, first['loc']))!a:.200}: {first['msg']}"}, 422)


def _needed[Part](part: Part | None, what: str) -> Part:
    if part is None:
        raise HTTPException(409, f"this needs {what}, and the server was started without one")
    return part


def _add_scoring(app: FastAPI, access: Access, rewards: Rewards | None) -> None:
    async def owner(key: Key) -> None:
        access.require_owner(key)

    def scores(rows: list[dict[str, Any]], whom: schemas.Audience) -> list[float]:
        check_alpha_and_level(whom.alpha, None)
        return _needed(rewards, "a run").scores(
            read_feedback(rows, responses_only=True), whom.annotator, whom.member, whom.alpha
        )

    @app.post("/score", dependencies=[Depends(owner)])
    def score(body: schemas.Responses) -> dict[str, list[float]]:
        """Each response's reward, as `rewards`. With nobody named, it is the population's."""
        return {"rewards": scores([{"prompt": body.prompt, "response": own} for own in body.responses], body)}

    @app.post("/rank", dependencies=[Depends(owner)])
    def rank(body: schemas.Responses) -> dict[str, Any]:
        """The responses' places in the request, best first, as `order`; and their `rewards`."""
        found = score(body)["rewards"]
        return {"order": sorted(range(len(found)), key=lambda at: -found[at]), "rewards": found}

    @app.post("/get_reward")
    def get_reward(
        body: schemas.Queries, options: Annotated[schemas.TrainerOptions, Query()], key: Key
    ) -> dict[str, Any]:
        """OpenRLHF's remote reward: `rewards`, `scores` and `extra_logs`."""
        access.require_owner(key or options.key, or_scoring=True)
        found = scores(openrlhf.rows_of(body.query, body.prompts), options)
        return {"rewards": found, "scores": found, "extra_logs": {}}


def _add_people(app: FastAPI, access: Access, rewards: Rewards | None, labelling: Labelling | None) -> None:
    def person(
        key: Key, annotator: Annotated[schemas.Id | None, Query(description="for the owner")] = None
    ) -> str:
        return access.person(key, annotator)

    Name = Annotated[str, Depends(person)]

    @app.get("/people")
    def people(key: Key) -> dict[str, int]:
        """For the owner: how many answers each person has given."""
        access.require_owner(key)
        return access.store.people()

    @app.post("/people")
    def invite(body: schemas.Invitation, key: Key, request: Request) -> dict[str, str]:
        """For the owner: a `link` to the labelling page for one person. Their earlier links go on working."""
        access.require_owner(key)
        own = access.store.new_link(body.annotator)
        return {"annotator": body.annotator, "key": own, "link": f"{request.base_url}label#{own}"}

    @app.delete("/people")
    def delete(annotator: Annotated[schemas.Id, Query()], key: Key) -> dict[str, bool]:
        """For the owner: erase a person from the store. If they are `in_run`, also use `hetrlhf forget`."""
        access.require_owner(key)
        with rewards.turn if rewards else nullcontext():
            deleted = access.store.delete(annotator)
            if labelling:
                labelling.forgotten()
        return {"deleted": deleted, "in_run": bool(rewards and annotator in rewards.model.annotators)}

    @app.get("/question")
    def question(name: Name) -> dict[str, Any]:
        """The person's next `question`, which is null when no pair is left, and their `progress`."""
        return _needed(labelling, "a pool").next(name)

    @app.post("/answer")
    def answer(body: schemas.Answering, name: Name) -> dict[str, Any]:
        """Store an answer, and get the next question. One that is sent twice counts once."""
        return _needed(labelling, "a pool").answer(name, body.question, body.choice)

    @app.post("/undo")
    def undo(body: schemas.Undoing, name: Name) -> dict[str, Any]:
        """Take an answer back, and get its question again."""
        return _needed(labelling, "a pool").undo(name, body.question)

    @app.get("/summary")
    def summary(name: Name) -> dict[str, Any]:
        """The person's `favourites` in the pool, their `cluster`, and its `cluster_share` of the people."""
        return _needed(labelling, "a pool").summary(name)

    @app.get("/profile", response_class=Response)
    def profile(name: Name) -> Response:
        """The person's profile, as the file that `--profile` takes."""
        served = _needed(rewards, "a run")
        labels = served.labels(name, access.store.answers(name))
        tables = (*served.model.history.labels_of([name]), *filter(None, [labels]))
        return Response(
            Profile(name, served.model.identity(), tables).to_bytes(), media_type="application/octet-stream"
        )


def _add_pages(app: FastAPI) -> None:
    """They are the same for everyone, and hold no data."""

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        template = jinja2.Template((_FILES / "docs.html.jinja").read_text("utf-8"), autoescape=True)
        return HTMLResponse(template.render(app.openapi()))

    @app.get("/{page}", include_in_schema=False)
    def static(page: str) -> Response:
        if page not in _PAGES:
            raise HTTPException(404, "there is no such page; /docs lists the routes")
        name = _PAGES[page]
        return Response((_FILES / name).read_bytes(), media_type=_TYPES[name.partition(".")[2]])
