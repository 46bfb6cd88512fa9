"""Hold the record of a chaos run against the groups' order and the limits."""

import bisect
from collections import defaultdict
from itertools import pairwise

from tests.chaos.check import read_runs

# Past the lease, or from the database that goes on, so that promise 2 no longer holds.
CUT_OFF = ("freeze", "long silence", "unreplicated", "old primary")


def check_flow(shape, folder, edits, faults):
    """Returns the broken promises."""
    runs = [(key, run) for key, its in read_runs(folder).items() for run in its]
    runs.sort(key=lambda each: each[1].start)
    for _, run in runs:
        deaths = [f.start for f in faults if f.kind in ("kill", "crash") and f.reached(run)]
        run.end = max(min([run.end, *deaths]), run.start)
    by_group = defaultdict(list)
    for key, run in runs:
        by_group[run.group].append((key, run))
    limit, of_group = shape.flow.get("limit"), shape.flow.get("group_limit")
    broken = _too_many("the outbox", runs, limit.running, faults)
    broken += _too_often(runs, limit.rate, faults) if limit.rate else []
    for group, its in by_group.items():
        broken += _too_many(f"group {group}", its, of_group.running if of_group else 1, faults)
        if shape.flow.get("in_order"):
            broken += _out_of_order(group, [each for each in its if each[0] not in edits], faults)
    return broken


def _is_stale(run, faults):
    """Whether its process was cut off while it ran, or just before."""
    return any(
        fault.kind in CUT_OFF
        and fault.reached(run)
        and fault.start <= run.end
        and run.start <= fault.end + 1
        for fault in faults
    )


def _too_many(what, runs, most, faults):
    broken, ends = [], []
    for key, run in runs:
        if not _is_stale(run, faults):
            ends = [end for end in ends if end > run.start] + [run.end]
            if len(ends) > most:
                broken.append(f"{what} had {len(ends)} running at once, with row {key}: {run}")
    return broken


def _too_often(runs, rate, faults):
    starts = [run.start for _, run in runs if not _is_stale(run, faults)]
    counts = [bisect.bisect_left(starts, at + 1) - n for n, at in enumerate(starts)]
    return [f"{max(counts)} rows started in a second"] if max(counts) > rate else []


def _out_of_order(group, runs, faults):
    """The rows may go back to an earlier one, as after a crash. They never go past one."""
    place = {key: n for n, key in enumerate(sorted({key for key, _ in runs}))}
    broken = []
    for (before, earlier), (key, run) in pairwise(runs):
        if _is_stale(earlier, faults) or _is_stale(run, faults):
            continue
        if place[key] > place[before] + (earlier.result == "ok"):
            broken.append(f"in group {group}, row {key} went past another after {before}: {run}")
    if runs and place[runs[0][0]]:
        broken.append(f"in group {group}, row {runs[0][0]} went past the first")
    return broken
