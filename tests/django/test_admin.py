"""The admin's mixin, and the page among a project's URLs."""

import textwrap

import pytest

from tests.django.conftest import django_database

APPS = ["admin", "auth", "contenttypes", "sessions", "messages"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = {
    "BACKEND": "django.template.backends.django.DjangoTemplates",
    "APP_DIRS": True,
    "OPTIONS": {"context_processors": ["django.contrib.messages.context_processors.messages"]},
}
URLS = """
from django.contrib import admin
from django.urls import include, path
from lab.models import Note
from looper.django import database, outbox
from looper.django.admin import DeliveryAdmin
from looper.django.web import urls

@admin.register(Note)
class NoteAdmin(DeliveryAdmin, admin.ModelAdmin):
    outbox = outbox(Note)
    exclude = ("delivered_at",)

page = urls((database(), outbox(Note)), authorize=lambda request: request.user.is_superuser)
urlpatterns = [path("admin/", admin.site.urls), path("ops/looper/", include(page))]
"""
PRELUDE = """
import re
from django.contrib.auth.models import Permission, User
from django.test import Client

def client_with(*rights, checks=False, **more):
    user = User.objects.create(username=str(User.objects.count()), is_staff=True, **more)
    user.user_permissions.set(Permission.objects.filter(codename__in=rights))
    (client := Client(enforce_csrf_checks=checks)).force_login(user)
    return client

def deliver(note):
    if note.pk > 1:
        raise GiveUp("<b>bad</b>")

Note.objects.bulk_create(Note() for _ in range(3))
Worker(database(), outbox(Note), deliver=deliver).drain()
Note.objects.create()
"""


@pytest.fixture
def site(script, settings, empty, tmp_path):
    database = django_database(empty) | {"ATOMIC_REQUESTS": True}
    if empty.kind == "sqlite":
        database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
    settings(
        DATABASES={"default": database},
        INSTALLED_APPS=["lab", *(f"django.contrib.{name}" for name in APPS)],
        MIDDLEWARE=MIDDLEWARE,
        TEMPLATES=[TEMPLATES],
        ROOT_URLCONF="urls",
        STATIC_URL="/static/",
        ALLOWED_HOSTS=["testserver"],
    )
    (tmp_path / "urls.py").write_text(URLS)
    return lambda code: script(PRELUDE + textwrap.dedent(code)).ends()


def test_the_admin_shows_states_and_repairs_under_the_change_permission(site):
    site("""
        from looper.db.transaction import Transaction
        viewer, editor = client_with("view_note"), client_with("change_note")

        def states():
            page = viewer.get("/admin/lab/note/").content.decode()
            return re.findall('field-looper_state">([^<]*)', page)[::-1]

        def act(client, verb, *keys):
            data = {"action": f"{verb}_delivery", "_selected_action": keys}
            return client.post("/admin/lab/note/", data, follow=True).content.decode()

        assert states() == ["delivered", "parked", "parked", "due"]
        change = editor.get("/admin/lab/note/2/change/").content.decode()
        assert "parked after 1 attempt(s): GiveUp: &lt;b&gt;bad" in change
        form = dict(re.findall(r'name="(scheduled_at_.)" value="([^"]+)"', change), text="edited")
        assert editor.post("/admin/lab/note/2/change/", form).status_code == 302
        act(viewer, "discard", 2)
        assert states()[1] == "parked"
        assert "2 of 3 row(s) discarded" in act(editor, "discard", 1, 2, 4)
        assert "1 of 1 row(s) will be retried" in act(editor, "retry", 3)
        assert states() == ["delivered", "discarded", "due", "discarded"]

        queries, rows = [], Transaction.rows
        Transaction.rows = lambda *given: queries.append(1) or rows(*given)
        states()
        few = len(queries)
        Note.objects.bulk_create(Note() for _ in range(90))
        assert len(states()) == 94 and 0 < len(queries) - few <= few
    """)


@pytest.mark.only("sqlite", "postgresql")
def test_the_page_takes_djangos_user(site):
    output = site("""
        assert client_with().get("/ops/looper/").status_code == 403
        client = client_with(checks=True, is_superuser=True)
        page = client.get("/ops/looper/", follow=True).content.decode()
        assert 'href="/ops/looper/page.css"' in page and "GiveUp: &lt;b&gt;" in page
        url, form = "/ops/looper/lab_note/discard", "application/x-www-form-urlencoded"
        assert client.post(url, "key=2", form).status_code == 403
        token = re.search('name="csrf" value="([^"]+)"', page)[1]
        answer = client.post(url, f"key=2&csrf={token}", form, follow=True)
        assert b"1 row(s) discarded" in answer.content
    """)
    assert "web.discard outbox='lab_note' by='1'" in output
