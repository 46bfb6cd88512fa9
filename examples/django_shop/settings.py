from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent
SECRET_KEY = "only for this example"
INSTALLED_APPS = ["shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "shop.sqlite3",
        # Or a transaction that reads first fails when it meets a worker's write.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
BROKER_URL = "amqp://guest:guest@127.0.0.1:5672/"
