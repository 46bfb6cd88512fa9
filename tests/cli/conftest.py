from tests.hosting.conftest import launch, mailer, named, project

__all__ = ["launch", "mailer", "named", "project"]
