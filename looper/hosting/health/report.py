"""What `status` tells of a daemon."""

import json
from dataclasses import dataclass, field
from typing import Literal

from looper.control import Details

# "dead" ended without tidying up. "silent" is alive, and does not answer.
State = Literal["stopped", "dead", "starting", "running", "paused", "stopping", "silent"]


@dataclass(frozen=True)
class Report:
    name: str
    state: State
    pid: int | None = None
    uptime: float | None = None  # seconds
    memory: int | None = None  # resident bytes
    last_poll: float | None = None  # seconds since 1970
    last_error: str | None = None
    log_file: str | None = None
    pid_file: str | None = None
    directory: str | None = None
    problems: list[str] = field(default_factory=list)
    details: Details = field(default_factory=dict)  # the looper's own: see `Control`
    processes: list[Details] = field(default_factory=list)  # a supervisor's children

    @property
    def alive(self) -> bool:
        return self.state not in ("stopped", "dead")

    @property
    def healthy(self) -> bool:
        return self.state in ("running", "paused", "stopping") and not self.problems

    def exit_status(self, *, check: bool = False) -> int:
        """The LSB's code for this state. With `check`, ill health is 1 too."""
        return {"stopped": 3, "dead": 1}.get(self.state, int(check and not self.healthy))

    def as_json(self) -> dict[str, object]:
        return vars(self) | {"paused": self.state == "paused", "healthy": self.healthy}

    def dumps(self) -> bytes:
        return json.dumps(vars(self), default=str).encode()

    @classmethod
    def loads(cls, data: bytes) -> "Report":
        sent = json.loads(data)  # perhaps by a daemon of another version
        return cls(**{key: sent[key] for key in cls.__dataclass_fields__ if key in sent})
