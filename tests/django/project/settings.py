SECRET_KEY = "for tests"
INSTALLED_APPS = ["lab"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "America/Los_Angeles"
USE_TZ = True
