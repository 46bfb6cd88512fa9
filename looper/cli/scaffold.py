"""`looper new` and `looper unit`."""

import getpass
import keyword
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import click

from looper.cli.common import say, script, the_one, with_options
from looper.errors import ConfigError
from looper.hosting import systemd
from looper.hosting.config.options import flag
from looper.hosting.config.project import find_project

_WORKER = '''\
"""Delivers each row of `messages` when it is due.

python {module}.py           work in the foreground, until Ctrl-C
python {module}.py start     or as a daemon; then status, stop, --help
"""

from pathlib import Path

import sqlalchemy as sa

import looper

# To use your own table, change `db` and `table`, and delete DEMO and `on_start`.
DEMO = Path(__file__).resolve().with_suffix(".db")


class {name}(looper.Worker):
    db = sa.URL.create("sqlite", database=str(DEMO))
    table = "messages"
    concurrency = 4

    def deliver(self, message):
        """Return, and the row is marked delivered. Raise, and it is tried again later."""
        print(f"delivering {{message.id}}: {{message.body}}")

    def on_start(self):
        """Make a database with one message in it."""
        if DEMO.exists():
            return
        messages = sa.Table(
            "messages",
            sa.MetaData(),
            sa.Column("id", sa.Integer, primary_key=True),
            sa.Column("body", sa.Text),
            sa.Column("scheduled_at", sa.DateTime, server_default=sa.func.now()),
            sa.Column("delivered_at", sa.DateTime),
            sa.Index("due", "scheduled_at", "id", sqlite_where=sa.text("delivered_at IS NULL")),
            sqlite_autoincrement=True,
        )
        with sa.create_engine(self.db).begin() as connection:
            messages.create(connection)
            connection.execute(messages.insert().values(body="Hello"))


if __name__ == "__main__":
    looper.main({name})
'''


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write NAME.py, a worker that runs as it is."""
    module = name.removesuffix(".py").replace("-", "_")
    title = "".join(part[:1].upper() + part[1:] for part in module.split("_"))
    if not all(word.isidentifier() and not keyword.iskeyword(word) for word in (module, title)):
        raise ConfigError(f"{name!r} can't name a module and a class; try one like sender")
    file = Path(f"{module}.py")
    for taken in (file, file.with_suffix(".db"), Path(module, "__init__.py")):
        if os.path.lexists(taken):
            raise ConfigError(f"{taken} exists already; choose another name")
    if module in sys.modules or ((spec := find_spec(module)) and spec.origin):
        raise ConfigError(f"{file} would hide Python's module {module!r}; choose another name")
    try:
        with file.open("x", encoding="utf-8") as output:
            output.write(_WORKER.format(module=module, name=title))
    except OSError as error:
        raise ConfigError(f"can't write {file}: {error.strerror}") from None
    say(f"Wrote {file}. Run it with: looper run {module}:{title}")


@click.command()
@click.argument("target", required=False)
@with_options()
def unit(target: str | None) -> None:
    """Print a systemd unit that runs TARGET with these options."""
    settings = the_one(target)
    directory = settings.directory if "directory" in settings.given else Path.cwd()
    if script():
        module = sys.modules["__main__"].__spec__  # set by `python -m`
        program = ["-m", module.name] if module else [str(_as_typed(Path(sys.argv[0]).absolute()))]
        command = [sys.executable, *program, "run"]
    else:
        command = [sys.executable, "-m", "looper", "run", target or ""]
        if target == settings.name and settings.named and "directory" not in settings.given:
            directory = find_project(directory).root
    for name, value in settings.given.items():
        command += [flag(name), str(_as_typed(value) if isinstance(value, Path) else value)]
    user = settings.user or getpass.getuser()
    click.echo(systemd.unit(settings.name, command, _as_typed(directory), user, settings.group))


def _as_typed(path: Path) -> Path:
    """Spell a path as the shell does, so that a unit made in `current` follows that link."""
    shell, path = Path(os.environ.get("PWD", ".")), Path(os.path.normpath(path))
    if shell.is_absolute() and shell.resolve() == Path.cwd() and path.is_relative_to(Path.cwd()):
        return shell / path.relative_to(Path.cwd())
    return path
