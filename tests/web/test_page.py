"""The page through its WSGI interface: who may see it, what it shows, and what its buttons do."""

import html
import re
import sys
import time

import flask
import httpx
import pytest
from a2wsgi import WSGIMiddleware
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import make_url
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from looper import (
    ConfigError,
    Flag,
    GiveUp,
    Outbox,
    Postpone,
    Scheduler,
    TaskWorker,
    Worker,
    every,
    offload,
    task,
)
from looper.web import app, board
from tests.flow.support import add, make, take
from tests.reports.support import MAILINGS, fail_with
from tests.servers import free_port
from tests.support import deliver_all, eventually
from tests.table.support import create, insert

sqlite = pytest.mark.only("sqlite")


def open_page(*targets):
    return Client(app(*targets, authorize=lambda request: True))


def words(response):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", response.text)).split())


def csrf(response):
    return re.search(r'name="csrf" value="([^"]+)"', response.text)[1]


@pytest.fixture(autouse=True)
def always_fresh(monkeypatch):
    monkeypatch.setattr(board, "_REST_BEFORE_A_VISIT", 0)


def test_it_shows_failures_and_its_buttons_act_on_exactly_those(db, logs):
    db.add(5, body="private")
    fail_with(db, GiveUp("no"), GiveUp("no"), GiveUp("no route"), ValueError("down"))
    client = open_page((db.engine, MAILINGS))
    page = client.get("/", follow_redirects=True)
    assert "due 1 scheduled 0 running 0 retrying 1 parked 3" in words(page)
    assert "GiveUp: no 2 parked, 0 retrying. Such as 1 , 2" in words(page)
    row = client.get("/mailings/row?key=3")
    assert "parked after 1 attempt(s)" in words(row) and "Traceback" in words(row)
    assert "private" not in page.text + row.text

    def press(verb, **form):
        data = form | {"csrf": csrf(page)}
        return words(client.post(f"/mailings/{verb}", data=data, follow_redirects=True))

    assert "2 row(s) discarded" in press("discard", error="GiveUp: no")
    assert "1 row(s) will be retried" in press("retry", key="3")
    assert "paused on every host" in press("pause") and deliver_all(db, MAILINGS) == []
    assert "paused" not in press("resume") and deliver_all(db, MAILINGS) == [3, 5]
    assert "Give one of" in press("retry") and "2 row(s)" in press("retry", rows="discarded")
    assert "error='GiveUp: no' changed=2" in logs("web.discard")[0] and logs("web.pause")
    assert client.get("/mailings/row?key=nope").status_code == 404


@sqlite
def test_only_true_lets_a_request_in(db):
    async def later(request):
        return True

    for verdict in (False, None, 1, "yes", later):
        client = Client(app((db.engine, "mailings"), authorize=lambda _, v=verdict: v))
        assert {client.get(p).status_code for p in ("/", "/mailings/", "/page.css")} == {403}
    client = Client(app((db.engine, "mailings"), authorize=lambda _: Response(status=401)))
    assert client.get("/mailings/").status_code == 401
    for wrong in (None, later):
        with pytest.raises(ConfigError, match="authorize"):
            app((db.engine, "mailings"), authorize=wrong)
    with pytest.raises(ConfigError, match="a pair"):
        app("mailings", authorize=bool)


@sqlite
def test_a_write_needs_a_post_from_the_page_itself(db):
    client = open_page((db.engine, "mailings"))
    token = {"csrf": csrf(client.get("/mailings/"))}
    assert client.get("/mailings/pause", query_string=token).status_code == 405
    for data, headers in (
        ({}, {}),
        ({"csrf": "é" * 43}, {}),
        (token, {"Sec-Fetch-Site": "same-site"}),
        (token, {"Origin": "http://localhost:9"}),
        (token, {"Origin": "null"}),
    ):
        assert client.post("/mailings/pause", data=data, headers=headers).status_code == 403
    assert not MAILINGS.status(db.engine).paused
    client.post("/mailings/pause", data=token, headers={"Origin": "http://localhost"})
    assert MAILINGS.status(db.engine).paused


def test_keys_errors_and_groups_stay_text(empty):
    create(empty, "notes", "title VARCHAR(40) PRIMARY KEY, tenant VARCHAR(40), delivered_at {time}")
    insert(empty, "notes", title='<i>"a&b/?#', tenant="<u>")
    box = Outbox("notes", scheduled_at=None, timezone="UTC", group_by="tenant", in_order=True)
    fail_with(empty, GiveUp("<script>{{7*7}} postgresql://me:hunter2@db"), outbox=box)
    client = open_page((empty.engine, box))
    page = client.get("/notes/")
    link = html.unescape(re.search(r'href="(/notes/row[^"]+)"', page.text)[1])
    row = client.get(link)
    assert "group <u>: behind parked row" in words(page) and "<script>{{7*7}}" in words(row)
    assert not re.search("<i>|<u>|<script>|hunter2", page.text + row.text)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]


@task(name="greet")
def greet(name):
    pass


class Nightly(Scheduler):
    @every(3600)
    def tidy(self):
        pass


def test_tasks_and_schedules_and_holders_have_their_pages(empty):
    offload(empty.engine, greet, args=("private",))
    with Nightly(empty.engine).background():
        eventually(lambda: len(empty.column("SELECT id FROM looper_tasks")) == 2)
    events = make(empty)
    add(empty, [1])
    held = take(empty, events)
    client = open_page(
        TaskWorker(empty.engine, tasks=[]), Nightly(empty.engine), (empty.engine, events)
    )
    assert "TaskWorker 0 0s 0 0 0 Nightly 0" in words(client.get("/"))
    assert "greet 1 no" in words(page := client.get("/taskworker/")) and "private" not in page.text
    assert re.search(r"tidy 2 never in \d", words(client.get("/nightly/")))
    assert re.search(rf":\d+ has 1: {held[0].key}", words(client.get("/events/")))


def test_the_chart_has_what_workers_deliver(db, monkeypatch):
    monkeypatch.setattr(board, "REFRESH_SECONDS", 1.5)
    monkeypatch.setattr(board, "_REST", 0)
    client = open_page((db.engine, "mailings"))
    token = {"csrf": csrf(client.get("/mailings/"))}

    def rate():
        time.sleep(0.1)
        page = words(client.post("/mailings/watch", data=token))
        return (found := re.search(r"Delivered a second ([\d.]+)", page)) and float(found[1])

    db.add(1000)
    rate()
    with Worker(db.engine, "mailings", deliver=id, rate=20).background():
        eventually(lambda: 15 < (rate() or 0) < 25)


@pytest.mark.only("postgresql", "mariadb")
def test_a_database_that_is_down_is_said_without_its_password(db):
    url = make_url(db.url).set(port=free_port(), password="hunter2")
    client = open_page((url, "mailings"), (db.engine, "mailings"))
    page = client.get("/mailings/")
    assert page.status_code == 503 and "refused" in words(page) and "hunter2" not in page.text
    assert "mailings Its table can't be read mailings 0" in words(client.get("/"))


@sqlite
@pytest.mark.parametrize("host", ["flask", "fastapi"])
def test_it_works_under_a_prefix(db, host):
    page = app((db.engine, "mailings"), authorize=lambda request: "X-Staff" in request.headers)
    if host == "flask":
        site = flask.Flask(__name__)
        site.wsgi_app = DispatcherMiddleware(site.wsgi_app, {"/ops/looper": page})
        client = httpx.Client(transport=httpx.WSGITransport(site), base_url="http://site.test")
    else:
        site = FastAPI()
        site.mount("/ops/looper", WSGIMiddleware(page))
        client = TestClient(site)
    client.follow_redirects = True
    assert client.get("/ops/looper/").status_code == 403
    client.headers["X-Staff"] = "1"
    shown = client.get("/ops/looper")
    links = re.findall(r'(?:href|src|action|data-watch)="(/[^"]*)"', shown.text)
    assert len(links) > 5 and all(link.startswith("/ops/looper/") for link in links)
    assert client.get("/ops/looper/page.css").status_code == 200
    assert "Resume" in client.post("/ops/looper/mailings/pause", data={"csrf": csrf(shown)}).text


@sqlite
def test_the_command_is_on_loopback_and_needs_its_token(db, spawn):
    command = [sys.executable, "-m", "looper", "web", "--db", db.url, "--table", "mailings"]
    server = spawn(command, "--port", "0")
    server.says("token=")
    link, port = re.search(r"http://127\.0\.0\.1:(\d+)/\S+", server.output).group(0, 1)
    with httpx.Client(follow_redirects=True, trust_env=False) as client:
        assert client.get(link[:-1]).status_code == 403
        page = client.get(link)
        assert page.status_code == 200 and page.url.path == "/mailings/" and not page.url.query
    assert server.output.count("token=") == 1
    assert "can't listen" in spawn(command, "--port", port).ends(1)


@sqlite
def test_the_command_refuses_to_write_to_another_ledger_than_the_workers(db, spawn):
    db.add(body="new")
    deliver_all(db, Outbox("mailings", delivered=Flag("body", pending="new", done="sent")))
    command = [sys.executable, "-m", "looper", "web", "--db", db.url, "--table", "mailings"]
    server = spawn(command, "--port", "0")
    server.says("token=")
    with httpx.Client(follow_redirects=True, trust_env=False) as client:
        page = client.get(re.search(r"http\S+", server.output)[0])
        for verb, form in (("pause", {}), ("discard", {"key": "1"})):
            answer = client.post(page.url.join(verb), data=form | {"csrf": csrf(page)})
            assert "use the ledger looper_mailings_body" in words(answer)
    status = MAILINGS.status(db.engine)
    assert not (status.paused or status.discarded)


@sqlite
def test_a_row_has_a_retry_button_only_if_a_retry_would_end_its_wait(empty):
    create(empty, "notes", "title VARCHAR(40) PRIMARY KEY, delivered_at {time}")
    for title in ("a", "b", "postponed by"):
        insert(empty, "notes", title=title)
    box = Outbox("notes", scheduled_at=None, timezone="UTC")
    fail_with(empty, Postpone(600), GiveUp("no"), outbox=box)
    client = open_page((empty.engine, box))
    pages = [client.get("/notes/row", query_string={"key": k}) for k in ("a", "b", "postponed by")]
    assert ["/notes/retry" in page.text for page in pages] == [True, True, False]
