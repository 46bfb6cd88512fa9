"""Serve the page by itself, to whoever has the link."""

import secrets
import socket
from collections.abc import Callable, Sequence

from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.utils import redirect

from looper.errors import ConfigError
from looper.web import guards
from looper.web.application import Application
from looper.web.board import Board


class _Quiet(WSGIRequestHandler):
    timeout = 30

    def log(self, *_: object, **__: object) -> None:
        """A request's line may hold the token, and an open tab would fill the terminal."""


def serve(boards: Sequence[Board], host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Runs until it is interrupted. `on_ready` is given the link."""
    token = secrets.token_urlsafe(32)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening = socket.create_server((host, port), family=family)
    except OSError as error:
        why = error.strerror or error
        raise ConfigError(f"can't listen on {host} port {port} ({why}); see --port") from None
    port = listening.getsockname()[1]
    cookie = f"looper_{port}"  # a browser keeps one jar for all of a host's ports

    def authorize(request: Request) -> bool | Response:
        if guards.are_equal(request.args.get("token", ""), token):
            response = redirect("/")  # so that the token leaves the address bar
            response.set_cookie(cookie, token, httponly=True, samesite="Lax")
            return guards.protect(request, response)
        if guards.are_equal(request.cookies.get(cookie, ""), token):
            return True
        return Response("Open the link that `looper web` printed when it started.\n", 403)

    application = Application(list(boards), authorize)
    with listening:
        server = make_server(
            host, port, application, True, request_handler=_Quiet, fd=listening.fileno()
        )
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        on_ready(f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/?token={token}")
        server.serve_forever()
