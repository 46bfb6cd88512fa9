"""The page, in a Django project's URLs."""

import io
from collections.abc import Callable

from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.http.response import HttpResponseBase
from django.urls import URLPattern, re_path
from django.views.decorators.csrf import csrf_exempt

from looper.errors import ConfigError
from looper.web import app


def urls(*targets: object, authorize: Callable[[HttpRequest], object]) -> list[URLPattern]:
    """Patterns for `path("looper/", include(urls(...)))`.

    Args:
        targets: As for `looper.web.app`. A worker's `Command` is one.
        authorize: Called with Django's request. It returns True to allow it, or a response to send
            instead. Anything else refuses it.
    """
    from werkzeug import Request

    if not callable(authorize):
        raise ConfigError("authorize must be a function from a request to True or False")
    application = app(*targets, authorize=lambda request: request.environ["looper.allowed"])

    @csrf_exempt  # it has a guard of its own
    def view(request: HttpRequest, rest: str) -> HttpResponseBase:
        if isinstance(verdict := authorize(request), HttpResponseBase):
            return verdict
        user = getattr(request, "user", None)
        environ = request.META | {
            "SCRIPT_NAME": _as_wsgi(request.path.removesuffix(f"/{rest}")),
            "PATH_INFO": _as_wsgi(f"/{rest}"),
            "HTTP_HOST": request.get_host(),
            "REMOTE_USER": str(user) if user else None,
            "wsgi.input": io.BytesIO(request.body),
            "wsgi.url_scheme": request.scheme,
            "looper.allowed": verdict,
        }
        answer = application.answer(Request(environ))
        response = HttpResponseRedirect(answer.location) if answer.location else HttpResponse()
        response.status_code, response.content = answer.status_code, answer.get_data()
        for name, value in answer.headers:
            if name == "Set-Cookie":
                response.cookies.load(value)
            else:
                response[name] = value
        return response

    # Under ATOMIC_REQUESTS, the request's lock on SQLite would keep the page's own writes out.
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    return [re_path(r"^(?P<rest>.*)\Z", view)]


def _as_wsgi(path: str) -> str:
    return path.encode().decode("latin-1")
