"""What keeps other sites from reading the page, or pressing its buttons."""

import hmac
import re
import secrets
from urllib.parse import quote

from werkzeug import Request, Response

_COOKIE = "looper_csrf"
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def csrf_token(request: Request) -> str:
    """The browser's, or a new one."""
    token = request.cookies.get(_COOKIE, "")
    return token if _TOKEN.fullmatch(token) else secrets.token_urlsafe(32)


def is_from_the_page(request: Request) -> bool:
    """The token alone would not do: a page on another port or subdomain can set the cookie."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site is not None:
        same_origin = site == "same-origin"
    else:  # a browser sends that only over HTTPS, or to this machine
        hosts = (request.host, request.headers.get("X-Forwarded-Host"))
        same_origin = origin is None or origin.partition("://")[2] in hosts
    return same_origin and are_equal(request.form.get("csrf", ""), csrf_token(request))


def are_equal(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def protect(request: Request, response: Response, token: str | None = None) -> Response:
    response.headers.update(_HEADERS)
    if token is not None and request.cookies.get(_COOKIE) != token:
        path = f"{quote(request.script_root)}/"
        response.set_cookie(
            _COOKIE, token, path=path, secure=request.is_secure, httponly=True, samesite="Lax"
        )
    return response
