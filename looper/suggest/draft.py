"""A declaration in the making, with the reasons for it and the doubts about it."""

import enum
from dataclasses import dataclass, field

from looper.db.types import Params, Value
from looper.table.delivered import Flag


class Blank(enum.Enum):
    """A value that nothing shows. It is printed as an undefined name, so that it can't be run."""

    PENDING = enum.auto()
    DONE = enum.auto()

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Question:
    """
    Attributes:
        option: The option of `Outbox` that the answer goes into.
        choices: Lines of Python to choose from.
    """

    option: str
    text: str
    choices: tuple[str, ...]


@dataclass
class Draft:
    """Any text from the database is put into it with `repr`.

    Attributes:
        options: The keywords for `Outbox`.
        cautions: For an option that rests on no evidence, a comment for its line.
        obstacles: What has to change in the database before any declaration will work.
    """

    table: str
    options: Params = field(default_factory=dict)
    cautions: dict[str, str] = field(default_factory=dict)
    evidence: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    def decide(self, option: str, value: Value, because: str) -> None:
        self.options[option] = value
        self.evidence.append(because)

    def assume(self, option: str, value: Value, caution: str) -> None:
        self.options[option] = value
        self.cautions[option] = caution

    def ask(self, option: str, text: str, *choices: str) -> None:
        self.questions.append(Question(option, text, choices))

    @property
    def flag(self) -> Flag | None:
        delivered = self.options.get("delivered")
        return delivered if isinstance(delivered, Flag) else None

    @property
    def blanks(self) -> list[Blank]:
        values = (*self.flag.pending, self.flag.done) if self.flag else ()
        return [value for value in values if isinstance(value, Blank)]

    def uses(self, column: str) -> bool:
        times = (self.options.get("scheduled_at"), self.options.get("delivered_at"))
        return column in times or (self.flag is not None and column == self.flag.column)
