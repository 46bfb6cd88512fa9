"""Claim the next rows of some groups, under the gate."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from looper.db.dialects.base.ops import Candidate, Oversize, Room, fitting
from looper.db.types import Key
from looper.ledger.existing import Suspects, claim_existing
from looper.ledger.groups.rota import Group
from looper.ledger.groups.round import Round
from looper.ledger.groups.sources import Sources
from looper.ledger.ledger import Ledger

T = TypeVar("T")
Runs = dict[Group, list[Candidate]]


@dataclass(frozen=True)
class Step:
    """One step of a round, for the groups whose turn it is."""

    ledger: Ledger
    sources: Sources
    suspects: Suspects
    round: Round
    groups: list[Group]

    def take_at_once(self) -> bool:
        """The short way, where each group may have a full share, and that is not a batch."""
        round_, draft, allowance = self.round, self.round.draft, self.round.allowance
        share = round_.room // len(self.groups)
        if allowance.capacity.in_batches or not allowance.locked:
            return False
        if round_.locked_out or draft.sql.bare:
            return False
        if allowance.in_turn:
            share = min(share, allowance.capacity.run)
        least = min(allowance.rows(group.id) for group in self.groups)
        if not 0 < share <= least or len(self.groups) > allowance.groups():
            return False
        params = round_.window | draft.lease(self.ledger) | {"bytes": min(draft.room.bytes, 1e18)}
        page = self.sources.claim_at_once(round_.tx, draft.sql, self.groups, share, params)
        if page is None:
            return False
        places: dict[str, list[int]] = {group.id: [] for group in self.groups}
        for n, group_id in enumerate(page.groups):
            places[group_id].append(n)
        order = _in_turns(places.values())
        keys = [page.keys[n] for n in order]
        if page.won < len(keys):
            keys = claim_existing(self.ledger, round_.tx, draft, keys, self.suspects).won
            round_.locked_out.update(set(page.keys).difference(keys))
        elif page.rows is not None:
            draft.add_rows([page.rows[n] for n in order])
        draft.keys += keys
        draft.size += page.size
        groups = dict(zip(page.keys, page.groups, strict=True))
        draft.admission.groups |= {key: groups[key] for key in keys}
        round_.rota.note_yield(len(self.groups), len(page.keys), share)
        for group in self.groups:
            round_.served(group, len(places[group.id]))
            if len(places[group.id]) < share:
                round_.leave(group)
            elif allowance.in_turn:
                round_.done.add(group.id)
        return True

    def find(self) -> Runs:
        """Each group's next rows, and one more to show whether that is all."""
        round_, runs = self.round, {}
        share = round_.share_of_rows(len(self.groups))
        count = share + 1 + 2 * len(round_.locked_out)
        found = self.sources.next_rows(
            round_.tx, round_.draft.sql, self.groups, count, round_.window
        )
        for group, run in found.items():
            if untried := [each for each in run if each.key not in round_.locked_out]:
                runs[group] = untried
            elif run:
                round_.done.add(group.id)
            else:
                round_.leave(group)
        round_.rota.note_yield(len(self.groups), sum(map(len, runs.values())), share)
        return runs

    def take(self, runs: Runs) -> None:
        """Claim as many of those as there is room for."""
        round_, draft, allowance = self.round, self.round.draft, self.round.allowance
        share, room = round_.share_of_rows(len(self.groups)), round_.room
        served = list(runs)[: int(min(allowance.groups(), room))]
        shares = {group: int(min(share, allowance.rows(group.id))) for group in served}
        spare = len(round_.locked_out)  # so that a long stretch of locked rows takes few steps
        wanted = _in_turns(runs[group][: shares[group] + spare] for group in served)
        try:
            wanted = list(fitting(wanted, Room(room + spare, draft.room.bytes)))
        except Oversize:
            if not draft.keys:
                raise
            draft.cut_short = True
            return
        found = self._lock([each.key for each in wanted])
        rows = _in_turns(self._had(runs[g], g, found)[: shares[g]] for g in served)[:room]
        won = set(self._claim(rows))
        draft.admission.groups |= {key: found[key] for key in won}
        if len(won) < len(wanted) and not allowance.spec.in_order:
            round_.locked_out.update(each.key for each in wanted if each.key not in found)
            round_.locked_out.update(each.key for each in rows if each.key not in won)
        tried = won | round_.locked_out
        for group in served:
            self.sources.passed(group, tried)
            self._end_turn(group, [each.key for each in runs[group]], won)

    def _lock(self, keys: Collection[Key]) -> dict[Key, str]:
        """Lock those that no one else has. Returns their groups, which may have been edited."""
        sql = self.round.draft.sql
        query = f"SELECT {sql.ops.select_keys}, {sql.group} FROM {sql.ops.rows_by_key}"
        rows = self.round.tx.rows(f"{query} {sql.ops.lock_rows}", sql.keys.bind(keys))
        return dict(sql.keys.fold(rows))

    def _had(self, run: list[Candidate], group: Group, found: dict[Key, str]) -> list[Candidate]:
        """Those of a run that were locked, and are still in its group. In order, with no gap."""

        def is_had(candidate: Candidate) -> bool:
            return found.get(candidate.key) == group.id

        in_order = self.ledger.spec.in_order
        return list(itertools.takewhile(is_had, run) if in_order else filter(is_had, run))

    def _claim(self, rows: Sequence[Candidate]) -> list[Key]:
        tx, draft, retries = self.round.tx, self.round.draft, self.sources.retries
        keys = won = [each.key for each in rows]
        params = self.round.window | draft.lease(self.ledger) | {"unreadable": 0}
        if keys and draft.sql.ops.insert_entries(tx, keys, params) < len(keys):
            won, outrun, unentered = claim_existing(self.ledger, tx, draft, keys, self.suspects)
            due = (each.key for run in retries.due.values() for each in run)
            if outrun or (unentered and not unentered.isdisjoint(due)):
                retries.forget()  # rivals have taken these, and so most of the rest
                draft.more = True
        draft.keys += won
        draft.size += sum(each.size for each in rows)
        return won

    def _end_turn(self, group: Group, keys: list[Key], won: set[Key]) -> None:
        round_, in_order = self.round, self.ledger.spec.in_order
        count = len(won.intersection(keys))
        round_.served(group, count)
        if count == len(keys) and not self.sources.has_more(group):
            round_.leave(group)
        elif round_.allowance.in_turn and (count or in_order):
            round_.done.add(group.id)
            round_.draft.more |= not in_order  # another slot may take its next batch
        elif not count and round_.locked_out.isdisjoint(keys):
            round_.done.add(group.id)


def _in_turns(runs: Iterable[Sequence[T]]) -> list[T]:
    """The first of each, then the second of each, and so on."""
    return [each for turn in itertools.zip_longest(*runs) for each in turn if each is not None]
