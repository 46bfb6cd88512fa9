"""Hold the record of a chaos run against the promises."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

# How long before its process died a row may have finished, and still not be recorded. Normally
# under 50 ms, but these runs overload the machine.
UNRECORDED_SECONDS = 2

# Faults that take the database from every worker, and end their connections.
OUTAGES = {"restart", "read-only", "promotion"}


@dataclass
class Run:
    key: int
    process: int  # its seat's count of starts. A supervisor's children share one
    pid: int
    start: float
    group: str
    seen_alive: float = 0
    end: float = math.inf
    result: str | None = None


@dataclass
class Fault:
    kind: str
    process: int | None  # None if it reached them all
    start: float
    end: float = math.inf
    pid: int | None = None  # if it reached only one of a supervisor's children
    key: int | None = None  # if it reached only one row
    frozen_at: float | None = None  # if a handler took the GIL for good, before this death

    def reached(self, run):
        return (
            self.process in (None, run.process)
            and self.pid in (None, run.pid)
            and self.key in (None, run.key)
        )


def read_runs(folder):
    runs = defaultdict(list)
    for path in folder.glob("record-*"):
        (process, pid), running = map(int, path.name.split("-")[1:]), {}
        for line in path.read_text().splitlines():
            event, key, moment, group = line.split()
            if event == "start":
                run = Run(int(key), process, pid, float(moment), group)
                running.setdefault(key, []).append(run)
                runs[int(key)].append(run)
            elif event == "alive":
                running[key][0].seen_alive = float(moment)
            else:
                run = running[key].pop(0)
                run.end, run.result = float(moment), event
    return {key: sorted(each, key=lambda run: run.start) for key, each in runs.items()}


def explain(first, second, body, edit, faults):
    """Which promise allows `second`, given that `first` had not failed. None if none does."""

    def during(kinds, start, end):
        return [
            fault
            for fault in faults
            if fault.kind in kinds
            and fault.reached(first)
            and fault.start <= end
            and fault.end >= start
        ]

    if during({"freeze", "long silence"}, first.start, second.start):
        return "its worker was frozen or cut off past the lease"
    if first.seen_alive > second.start:
        return None
    for death in during({"kill", "crash", "exit"}, first.start, second.start):
        if first.result is None:
            return "in hand when its process died"
        held_up = during(OUTAGES | {"silence", "lock", "slow trigger"}, first.end, death.start)
        time_to_record = (death.frozen_at or death.start) - first.end
        if held_up or (death.kind != "exit" and time_to_record < UNRECORDED_SECONDS):
            return "finished, but not recorded when its process died"
    if first.end > second.start:
        return None
    if body == "effect" and during(OUTAGES | {"drop", "silence"}, first.start, second.start):
        return "its session's transaction was lost in an outage"
    if body == "effect" and during({"conflict"}, first.start, second.start):
        return "its session's transaction lost a conflict with another node"
    if edit == "postpone":
        return "moved to a future time in flight"
    return None


def check(db, shape, folder, bodies, edits, faults):
    """Returns the broken promises, and the count of repeated runs by reason."""
    runs, broken, repeats = read_runs(folder), shape.contradictions(db), Counter()
    delivered, effects = shape.delivered(db, bodies, edits), Counter(db.effects())
    parked = shape.parked(db)
    for key, body in bodies.items():
        its, edit = runs.get(key, []), edits.get(key)
        withdrawn = edit in ("delete", "cancel", "mark")
        if key in delivered and edit != "mark" and not any(run.result == "ok" for run in its):
            broken.append(f"row {key} is marked, but no handler succeeded")
        if key not in delivered and key not in parked and not withdrawn:
            broken.append(f"row {key} ({body}) is lost")
        if key in parked and body not in ("poison", "fatal"):
            deaths = [run for run in its if any(_ended(run, fault) for fault in faults)]
            if "process died" not in parked[key] or len(deaths) < 2:
                broken.append(f"row {key} ({body}) was parked unjustly: {parked[key]}")
        due = int(body == "effect" and key in delivered)
        allowed = (0, 1) if withdrawn else (1, 2) if due and edit == "postpone" else (due,)
        if effects[key] not in allowed:
            broken.append(f"row {key} had its effect {effects[key]} times")
        for first, second in pairwise(its):
            if first.result == "fail" and first.end <= second.start:
                continue
            reason = (
                _unreplicated(first, second, faults)
                or explain(first, second, body, edit, faults)
                or _thawed(second, first, faults)
            )
            repeats[reason] += 1
            if reason is None:
                broken.append(f"row {key} ({body}) ran again with no cause: {first}, {second}")
    return broken, repeats


def _ended(run, fault):
    kinds = ("kill", "crash", "freeze", "long silence")
    return fault.kind in kinds and fault.reached(run) and fault.end >= run.start


def _unreplicated(first, second, faults):
    """The causes that only a failover to an asynchronous replica has."""
    for fault in faults:
        if fault.kind == "unreplicated":
            if first.start <= fault.end and fault.start <= first.end + UNRECORDED_SECONDS:
                return "its claim or its mark had not reached the replica"
        elif fault.kind == "old primary" and any(
            fault.reached(run) and fault.start <= run.start <= fault.end for run in (first, second)
        ):
            return "a worker had stayed with the old primary"
    return None


def _thawed(second, first, faults):
    """A stale holder that thaws may start a row that it had read just before it froze."""
    for fault in faults:
        covers = fault.start <= first.start and 0 <= second.start - fault.end < 1
        if fault.kind == "freeze" and fault.process == second.process and covers:
            return "its worker was frozen or cut off past the lease"
    return None
