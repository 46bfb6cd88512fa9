"""Routes: a list of outboxes, a page for each, one for a row, and the buttons."""

import inspect
import re
import time
from collections.abc import Callable, Iterable
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, NotFound
from werkzeug.routing import Map, Rule
from werkzeug.utils import redirect

from looper import log, wording
from looper.errors import ConfigError
from looper.reports import counts
from looper.reports.failures import FAILED_ELSEWHERE, Match, pattern_of
from looper.reports.inspector import Inspector
from looper.reports.keys import key_text, keys_for
from looper.reports.repairs import Choice
from looper.reports.sample import FEW_ENTRIES
from looper.reports.why import explain_text
from looper.web import chart, guards
from looper.web.board import REFRESH_SECONDS, Board, Unavailable

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIEnvironment

_LONGEST_FORM = 100_000
_ASSETS = {"page.css": "text/css", "page.js": "text/javascript"}
_ROUTES = Map(
    [
        Rule("/", endpoint="index", methods=["GET"]),
        Rule("/<any('page.css', 'page.js'):name>", endpoint="asset", methods=["GET"]),
        Rule("/<slug>/", endpoint="outbox", methods=["GET"]),
        Rule("/<slug>/row", endpoint="row", methods=["GET"]),
        Rule("/<slug>/watch", endpoint="watch", methods=["POST"]),
        Rule("/<slug>/<any(retry, discard, pause, resume):verb>", endpoint="act", methods=["POST"]),
    ]
)


def app(*targets: object, authorize: Callable[[Request], object]) -> "Application":
    """The page, as a WSGI application that can be mounted under any prefix.

    Args:
        targets: Each a `Worker` or a `Scheduler`, as a class or an instance, or a pair of a `db`
            and a table. None is run.
        authorize: Called with each request, as a `werkzeug.Request`. It returns True to allow it,
            or a `werkzeug.Response` to send instead. Anything else refuses it.
    """
    if not callable(authorize) or inspect.iscoroutinefunction(authorize):
        raise ConfigError("authorize must be a plain function from a request to True or False")
    if not targets:
        raise ConfigError("give the page a Worker to show, or a pair (db, table)")
    return Application([Board(target) for target in targets], authorize)


class Application:
    def __init__(self, boards: list[Board], authorize: Callable[[Request], object]) -> None:
        self._authorize = authorize
        self.boards: dict[str, Board] = {}
        for board in boards:
            slug = re.sub(r"[^a-z0-9_]+", "-", board.name.lower()).strip("-") or "outbox"
            self.boards[f"{slug}-{len(self.boards) + 1}" if slug in self.boards else slug] = board
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("looper.web"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters.update(
            key=key_text, span=wording.span, clean=log.clean, number="{:,.0f}".format
        )
        self._templates.globals.update(
            boards=self.boards,
            chart=chart,
            states=counts.STATES,
            few=FEW_ENTRIES,
            by_key_only=pattern_of(FAILED_ELSEWHERE),
            refresh=REFRESH_SECONDS,
            now=time.time,
        )

    def __call__(self, environ: "WSGIEnvironment", start: "StartResponse") -> Iterable[bytes]:
        return self.answer(Request(environ))(environ, start)

    def answer(self, request: Request) -> Response:
        request.max_content_length = _LONGEST_FORM
        try:
            verdict = self._authorize(request)
            if isinstance(verdict, Response):
                return verdict
            # Not any true value: a method that was not called, or a coroutine, would be one.
            if verdict is not True:
                raise Forbidden("You are not allowed to see this page.")
            if request.method == "POST" and not guards.is_from_the_page(request):
                raise Forbidden("This request did not come from the page. Reload it.")
            visit = _Visit(self._templates, self.boards, request)
            return guards.protect(request, visit.answer(), visit.csrf)
        except HTTPException as refusal:
            return guards.protect(request, Response.force_type(refusal.get_response()))


class _Visit:
    """One request that has been allowed. Each endpoint is a method."""

    def __init__(
        self, templates: jinja2.Environment, boards: dict[str, Board], request: Request
    ) -> None:
        self._templates, self._boards, self._request = templates, boards, request
        self._urls = _ROUTES.bind_to_environ(request.environ)
        self._slug: str | None = None
        self.csrf = guards.csrf_token(request)

    def answer(self) -> Response:
        endpoint, values = self._urls.match()
        arguments = dict(values)
        if slug := arguments.pop("slug", None):
            if slug not in self._boards:
                raise NotFound
            self._slug, arguments["board"] = slug, self._boards[slug]
        try:
            response: Response = getattr(self, f"_{endpoint}")(**arguments)
        except Unavailable as error:
            return self._render("unavailable", 503, why=str(error), acted=endpoint == "act")
        return response

    def _url(self, endpoint: str, **values: object) -> str:
        own = {} if endpoint in ("index", "asset") else {"slug": self._slug}
        return self._urls.build(endpoint, own | values)

    def _render(self, name: str, status: int = 200, **values: Any) -> Response:
        template = self._templates.get_template(f"{name}.html")
        values |= {"url": self._url, "csrf": self.csrf, "slug": self._slug}
        page = template.render(values, said=self._said())
        return Response(page.encode(errors="replace"), status, mimetype="text/html")

    def _said(self) -> str | None:
        """What the last button did. None of it is the link's own text."""
        verb, count = self._request.args.get("did"), self._request.args.get("rows", 0, type=int)
        return {
            "retry": f"{count:,} row(s) will be retried.",
            "discard": f"{count:,} row(s) discarded.",
        }.get(verb or "")

    def _asset(self, name: str) -> Response:
        file = resources.files("looper.web") / "static" / name
        return Response(file.read_bytes(), mimetype=_ASSETS[name])

    def _index(self) -> Response:
        if len(self._boards) == 1:
            return redirect(self._url("outbox", slug=next(iter(self._boards))))
        samples: dict[str, object] = {}
        for slug, board in self._boards.items():
            try:
                samples[slug] = board.snapshot(visit=True).counts
            except Unavailable:
                samples[slug] = None
        return self._render("index", samples=samples)

    def _outbox(self, board: Board, *, visit: bool = True) -> Response:
        snapshot = board.snapshot(visit=visit)
        return self._render("outbox", board=board, snapshot=snapshot, history=list(board.history))

    def _watch(self, board: Board) -> Response:
        """An open tab's poll. It is a POST since the first may create `looper_flow`."""
        board.ask_for_tallies()
        return self._outbox(board, visit=False)

    def _row(self, board: Board) -> Response:
        if not (text := self._request.args.get("key", "")):
            return redirect(self._url("outbox"))
        found = board.use(lambda each: each.look(lambda ledger, tx: explain_text(ledger, tx, text)))
        status = 404 if found.state == "missing" else 200
        return self._render("row", status, board=board, key=text, why=found)

    def _act(self, board: Board, verb: str) -> Response:
        form = self._request.form
        chosen = {name: form[name] for name in ("key", "error", "rows") if name in form}
        if verb in ("retry", "discard") and len(chosen) != 1:
            raise BadRequest("Give one of key, error and rows.")
        count = None
        try:
            count = board.use(lambda inspector: _carry_out(inspector, verb, chosen))
        finally:
            board.forget()
            user = self._request.remote_user or self._request.remote_addr
            shown = {name: log.clean(text)[:200] for name, text in chosen.items()}
            log.warning(f"web.{verb}", outbox=board.name, by=user, **shown, changed=count)
        back = {"endpoint": "row", "key": form["key"]} if "key" in form else {"endpoint": "outbox"}
        return redirect(self._url(**back, did=verb, rows=count), 303)


def _carry_out(inspector: Inspector, verb: str, chosen: dict[str, str]) -> int:
    if verb in ("pause", "resume"):
        return int(inspector.set_paused(verb == "pause"))
    if "key" in chosen:
        keys = inspector.look(lambda ledger, tx: keys_for(ledger, tx, [chosen["key"]]))
        choice = Choice(list(keys.values()))
    elif "error" in chosen:
        choice = Choice(match=Match(chosen["error"], whole=True))
    elif chosen["rows"] in ("failed", "discarded"):
        choice = Choice(discarded=chosen["rows"] == "discarded")
    else:
        raise BadRequest("rows must be failed or discarded.")
    return inspector.retry(choice) if verb == "retry" else inspector.discard(choice)
