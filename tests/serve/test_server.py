"""`hetrlhf serve`, as a real server, from an empty store to a verdict and personal rewards."""

import shutil
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pytest

import hetrlhf
from hetrlhf.cli.main import main
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.reward import RewardModel
from hetrlhf.runs.folder import save
from hetrlhf.serve.openrlhf import rows_of
from tests import tiny
from tests.serve.servers import POOL, SIMULATED, bearer, choice_of, free_port, running

pytestmark = pytest.mark.short_chains

MARKUP = ' <img src=x onerror="document.title=1">'
PLANS = [row["response"] for row in POOL[:6]]


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        # Without the page's own policy, so that it is the escaping that is tested.
        yield driver.chromium.launch(executable_path=chromium).new_page(bypass_csp=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    tiny.write_rows(folder / "pool.jsonl", [row | {"response": row["response"] + MARKUP} for row in POOL])
    return folder


def wait_for_count(page, answers):
    page.wait_for_function(
        f"document.body.ariaBusy == 'false' && progress.innerText.includes('· {answers} ')"
    )


def shown(page):
    places = {"prompt": "#prompt", "response_a": "#a", "response_b": "#b"}  # prompts share responses
    return {name: page.locator(place).text_content() for name, place in places.items()}


@pytest.fixture(scope="module")
def collected(folder, page):
    """The answers that were acknowledged, from an empty store on.

    One person labels on the page, and then twelve at once. The server is killed four times meanwhile.
    """
    arguments = "--pool", folder / "pool.jsonl", "--store", folder / "first.sqlite", "--port", free_port()
    acknowledged, given_up, work = [], threading.Event(), []

    def label_on_the_page():
        question = shown(page)
        page.keyboard.press((choice := choice_of(12, question))[0])
        # The page does not show the space that each plan begins with.
        acknowledged.append(("p12", f" {question['response_a']}", f" {question['response_b']}", choice))

    with running(folder, *arguments) as owner:
        page.goto(owner.post("/people", json={"annotator": "p12"}).json()["link"])
        for count in range(19):
            wait_for_count(page, count)
            label_on_the_page()
        wait_for_count(page, 19)
    label_on_the_page()
    page.wait_for_selector("#problem")

    def label(person, address, key):
        def call(method, path, **options):
            while not given_up.is_set():
                try:
                    return client.request(method, path, **options).raise_for_status().json()["question"]
                except httpx.TransportError:
                    time.sleep(0.05)

        with httpx.Client(base_url=address, headers=bearer(key), timeout=60, trust_env=False) as client:
            question = call("GET", "/question")
            for _ in range(30):
                choice = choice_of(person, question)
                following = call("POST", "/answer", json={"question": question["id"], "choice": choice})
                acknowledged.append((f"p{person}", question["response_a"], question["response_b"], choice))
                question = following

    with ThreadPoolExecutor(12) as people:
        try:
            for enough in (80, 170, 260, 380):
                with running(folder, *arguments) as owner:
                    if not work:
                        wait_for_count(page, 20)
                        keys = [
                            owner.post("/people", json={"annotator": f"p{at}"}).json()["key"]
                            for at in range(12)
                        ]
                        work = [people.submit(label, at, owner.base_url, key) for at, key in enumerate(keys)]
                    while len(acknowledged) < enough and not any(
                        own.done() and own.exception() for own in work
                    ):
                        time.sleep(0.005)
        finally:
            given_up.set()
    assert [own.exception() for own in work] == [None] * 12
    return acknowledged


@pytest.fixture(scope="module")
def verdict(folder, collected, tiny_model):
    arguments = folder / "first.sqlite", "--backbone", tiny_model("bert"), "--out", folder / "out"
    assert main(["compare", *map(str, arguments)]) == 0
    return folder / "out"


@pytest.fixture(scope="module")
def trained(folder, tiny_model):
    """From fixed labels, since which pairs are collected depends on who comes first."""
    rows = [
        {"prompt": row["prompt"], "annotator": f"p{at // 40}"}
        | {side: row[side] + MARKUP for side in ("chosen", "rejected")}
        for at, row in enumerate(SIMULATED.rows[: 12 * 40])
    ]
    feedback, backbone = read_feedback(rows), Backbone(BackboneConfig(tiny_model("bert"), frozen=1))
    head = fit_bayesian_head(texts := backbone.represent(feedback), feedback)
    clusters = {name: at % 2 for at, name in enumerate(feedback.annotators)}
    model = RewardModel.personal(backbone, head, feedback.annotators, clusters)
    model.summarise(texts, feedback)
    save(model, folder / "trained")
    return folder / "trained"


@pytest.fixture(scope="module")
def owner(folder, trained):
    with running(
        folder, trained, "--pool", folder / "pool.jsonl", "--store", folder / "later.db", "--port", 0
    ) as client:
        yield client


def answer(owner, name, person, count):
    reply, rows = owner.get("/question", params={"annotator": name}).json(), []
    for _ in range(count):
        question = reply["question"]
        rows.append(question | {"annotator": name, "choice": choice_of(person, question)})
        body = {"question": question["id"], "choice": rows[-1]["choice"]}
        reply = owner.post("/answer", params={"annotator": name}, json=body).json()
    return rows, reply


def rewards(run, name=None, **options):
    rows = [{"prompt": "Plan.", "response": plan, "annotator": name} for plan in PLANS]
    return pytest.approx([row["reward"] for row in hetrlhf.score(run, rows, **options)], abs=1e-3)


def scored(owner, path="/score", **whom):
    return owner.post(path, json={"prompt": "Plan.", "responses": PLANS, **whom}).raise_for_status().json()


def test_every_acknowledged_answer_survives_once_with_its_sides(folder, collected):
    stored = read_feedback(folder / "first.sqlite")
    words = {1: "a", 0: "b", 0.5: "tie"}
    found = [
        (stored.annotators[who], stored.responses[a], stored.responses[b], words[win])
        for who, (a, b), win in zip(stored.annotator, stored.items, stored.values[:, 0], strict=True)
    ]
    assert sorted(found) == sorted(collected) and stored.sided.all()
    assert 0.35 < np.mean([a < b for _, a, b, _ in found]) < 0.65
    assert (folder / "first.sqlite").stat().st_mode & 0o077 == 0


def test_the_first_labels_give_a_verdict(verdict):
    assert '"finding": "disagree"' in (verdict / "results.json").read_text()


def test_a_person_is_scored_as_adapt_would(owner, trained, tmp_path):
    run = hetrlhf.load(trained)
    assert scored(owner, annotator="dana")["rewards"] == rewards(run)
    first, _ = answer(owner, "dana", 13, 3)
    assert scored(owner, annotator="dana")["rewards"] == rewards(hetrlhf.adapt(run, first), "dana")
    more, reply = answer(owner, "dana", 13, 12)
    again = {"question": more[-1]["id"], "choice": more[-1]["choice"]}
    assert (
        owner.post("/answer", params={"annotator": "dana"}, json=again).json()["progress"]
        == reply["progress"]
    )
    adapted = hetrlhf.adapt(run, first + more)
    ranked = scored(owner, "/rank", annotator="dana")
    assert ranked["rewards"] == rewards(adapted, "dana")
    assert [ranked["rewards"][at] for at in ranked["order"]] == sorted(ranked["rewards"], reverse=True)
    progress = reply["progress"]
    assert (
        progress["answers"] == 15 and progress["enough"] and progress["predicted"] > 0.7 * progress["out_of"]
    )
    summary = owner.get("/summary", params={"annotator": "dana"}).json()
    assert summary["cluster"] == run.clusters["p1"] != run.clusters["p0"]
    truth = SIMULATED.true_rewards([row["response"] for row in POOL + summary["favourites"][:1]])[:, 13]
    assert truth[-1] > np.median(truth)
    (tmp_path / "dana").write_bytes(owner.get("/profile", params={"annotator": "dana"}).content)
    assert ranked["rewards"] == rewards(run, "dana", profile=tmp_path / "dana")


def test_clusters_alphas_and_many_clients_at_once(owner, trained):
    run = hetrlhf.load(trained)
    assert scored(owner, alpha="-inf")["rewards"] == rewards(run, alpha=-np.inf)
    assert scored(owner, annotator="p0")["rewards"] == rewards(run, "p0")
    alike = [rewards(run, name).expected for name, own in run.clusters.items() if own == 1]
    assert scored(owner, member="1")["rewards"] == pytest.approx(np.mean(alike, 0), abs=1e-3)
    bodies = [{"prompt": f"Plan {at}.", "responses": [f"Go {at}.", PLANS[at % 6]]} for at in range(24)]
    with ThreadPoolExecutor(12) as clients:
        found = list(clients.map(lambda body: owner.post("/score", json=body).json()["rewards"], bodies))
    assert found == [pytest.approx(run.score(**body).tolist(), abs=1e-3) for body in bodies]


def test_openrlhf_gets_rewards_by_a_key_that_only_scores(owner, trained, folder):
    address = (folder / "printed.txt").read_text().split("OpenRLHF: ")[1].split()[0]
    prompt = "<|im_start|>user\nPlan.<|im_end|>\n<|im_start|>assistant\n"
    body = {
        "query": [f"{prompt}{plan}<|im_end|>" for plan in PLANS],
        "prompts": [prompt] * 6,
        "labels": [""] * 6,
    }
    reply = httpx.post(f"{address}&annotator=p0", json=body, trust_env=False).json()
    chat = [{"role": "user", "content": "Plan."}]
    expected = hetrlhf.load(trained).score(chat, PLANS, "p0").tolist()
    assert reply["rewards"] == reply["scores"] == pytest.approx(expected, abs=1e-3)
    assert owner.get("/people", headers=bearer(address.split("=")[1])).status_code == 401


def test_queries_lose_their_templates_and_special_tokens():
    turn = "<|start_header_id|>{}<|end_header_id|>\n\n"
    llama = f"<|begin_of_text|>{turn.format('user')}Hi<|eot_id|>{turn.format('assistant')}"
    long = "word " * 200 + "TL;DR:"
    assert rows_of([f"{llama}Yes.<|eot_id|>", f"{long[300:]} a <b></s>"], [llama, long]) == [
        {"prompt": [{"role": "user", "content": "Hi"}], "response": "Yes."},
        {"prompt": long, "response": " a <b>"},
    ]


def test_a_link_opens_only_its_own_person(owner, folder):
    key = owner.post("/people", json={"annotator": "lee"}).json()["key"]
    routes = [
        (method, path) for path, own in owner.get("/openapi.json").json()["paths"].items() for method in own
    ]
    question = owner.get("/question", headers=bearer(key)).json()["question"]["id"]
    bodies = {
        "/answer": {"question": question, "choice": "a"},
        "/undo": {"question": question},
        "/people": {"annotator": "p0"},
        "/get_reward": {"query": ["ab"], "prompts": ["a"]},
    }
    for method, path in routes:
        body = bodies.get(path, {"prompt": "p", "responses": ["r"]}) if method == "post" else None
        for given, refusals in ((key, (401, 403)), (key[:-1], (401,)), ("x", (401,))):
            reply = owner.request(method, path, params={"annotator": "p0"}, json=body, headers=bearer(given))
            assert reply.status_code in refusals, (method, path)
    assert len(routes) == 11 and all(
        f"{method.upper()} {path}" in owner.get("/docs").text for method, path in routes
    )
    token = owner.headers["Authorization"].split()[1]
    assert (folder / "printed.txt").read_text().count(token) == 1
    assert key.encode() not in (folder / "later.db").read_bytes()


def test_other_sites_oversized_requests_and_slips_are_refused(owner):
    assert owner.get("/people", headers={"Origin": "https://elsewhere.example"}).status_code == 403
    with socket.create_connection((owner.base_url.host, owner.base_url.port), 10) as raw:
        raw.sendall(b"POST /score HTTP/1.1\r\nHost: here\r\nContent-Length: 9000000\r\n\r\n")
        assert b" 413 " in raw.recv(100)
    good = {"prompt": "p", "responses": ["r"]}
    slips = {"anotator": "p0"}, {"annotator": "P0"}, {"member": "9"}, {"alpha": "nan"}, {"prompt": [{"a": 1}]}
    assert [owner.post("/score", json=good | slip).status_code for slip in slips] == [422, 400, 400, 400, 400]
    for written in ('"responses": [NaN]', '"responses": ["r"], "annotator": "\\ud800"'):
        reply = owner.post(
            "/score", content=f'{{"prompt": "p", {written}}}', headers={"Content-Type": "application/json"}
        )
        assert reply.status_code == 422
    body = {"question": "0" * 32, "choice": "a"}
    assert owner.post("/answer", params={"annotator": "lee"}, json=body).status_code == 400


def test_a_deleted_person_leaves_no_trace(owner, trained, folder):
    key = owner.post("/people", json={"annotator": "leaver"}).json()["key"]
    answer(owner, "leaver", 0, 3)
    assert scored(owner, annotator="leaver")["rewards"] != rewards(trained)
    assert owner.delete("/people", params={"annotator": "leaver"}).json() == {
        "deleted": True,
        "in_run": False,
    }
    assert scored(owner, annotator="leaver")["rewards"] == rewards(trained)
    assert owner.get("/question", headers=bearer(key)).status_code == 401
    assert b"leaver" not in (folder / "later.db").read_bytes()


def test_answers_outlast_their_pool(owner, trained, folder, tmp_path):
    answer(owner, "kim", 1, 4)
    shutil.copy(folder / "later.db", tmp_path / "copy.db")
    with running(tmp_path, trained, "--store", tmp_path / "copy.db", "--port", 0) as later:
        assert scored(later, annotator="kim")["rewards"] == pytest.approx(
            scored(owner, annotator="kim")["rewards"], abs=1e-3
        )


def test_the_page_works_by_keyboard_and_on_a_phone(owner, page):
    def press(key, answers):
        page.keyboard.press(key)
        wait_for_count(page, answers)

    page.goto(owner.post("/people", json={"annotator": "sam"}).json()["link"])
    page.wait_for_selector("#asking")
    first = shown(page)
    press("t", 1)
    press("u", 0)
    assert shown(page) == first and MARKUP in first["response_a"]
    press("s", 0)
    assert shown(page) != first
    for count in range(1, 9):
        press(choice_of(0, shown(page))[0], count)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click("[data-action=a]")
    press("x", 9)
    assert "foresaw" in page.inner_text("#progress") and owner.get("/people").json()["sam"] == 9
    page.keyboard.press("f")
    page.wait_for_selector("#finished")
    assert "nearest to group" in page.inner_text("#group") and MARKUP in page.inner_text("#favourites")
    assert (page.locator("img").count(), page.title()) == (0, "Which is better?")


@pytest.mark.parametrize(
    ("pragma", "cause"), [("user_version = 2", "upgrade"), ("application_id = 1", "not a store")]
)
def test_another_database_is_refused_and_left_alone(folder, collected, tmp_path, capsys, pragma, cause):
    shutil.copy(folder / "first.sqlite", store := tmp_path / "other.sqlite")
    with closing(sqlite3.connect(store)) as database:
        database.execute(f"PRAGMA {pragma}")
    before = store.read_bytes()
    assert main(["serve", "--pool", str(folder / "pool.jsonl"), "--store", str(store), "--port", "0"]) == 2
    assert cause in capsys.readouterr().err and store.read_bytes() == before
    with pytest.raises(hetrlhf.InputError, match=cause):
        read_feedback(store)
