"""The docs' workers for django-post_office and django-mailer. The checks are in `mail/`."""

import pytest

from tests.django.conftest import django_database

SETTINGS = {
    "post_office": {
        "EMAIL_BACKEND": "post_office.EmailBackend",
        "POST_OFFICE": {"BACKENDS": {"default": "post.Backend"}, "MAX_RETRIES": 1},
        "TEMPLATES": [{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    },
    "mailer": {
        "EMAIL_BACKEND": "mailer.backend.DbBackend",
        "MAILER_EMAIL_BACKEND": "post.Backend",
        "MAILER_USE_FILE_LOCK": False,
    },
}
ADMIN = ["django.contrib.admin", "django.contrib.auth", "django.contrib.contenttypes"]

RUN_CHECKS = """
    import importlib, sys
    import django
    from django.core.management import call_command

    django.setup()
    call_command("migrate", sys.argv[1], verbosity=0)
    checks = importlib.import_module(f"check_{sys.argv[1]}")
    for name, check in vars(checks).items():
        if name.startswith("check_"):
            check()
            checks.tidy()
            print("passed:", name)
"""


@pytest.mark.parametrize("package", SETTINGS)
def test_the_documented_worker_sends_the_packages_queue(package, empty, copy, settings, spawn):
    copy("examples/django_shop")
    copy("tests/django/mail")
    database = django_database(empty)
    if empty.kind == "sqlite":
        database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
    settings(
        DATABASES={"default": database},
        INSTALLED_APPS=["shop", package, *ADMIN],
        # The admin is here for its actions. It serves no pages, and so has no middleware.
        SILENCED_SYSTEM_CHECKS=[f"admin.E{number}" for number in range(402, 411)] + ["admin.W411"],
        **SETTINGS[package],
    )
    output = spawn(RUN_CHECKS, package, env={"DJANGO_SETTINGS_MODULE": "settings"}).ends(
        timeout=120
    )
    assert "passed: check_two_processes" in output
