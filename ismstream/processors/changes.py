"""Applies a sink's mapping to one table's changes from a log, to the rows both before and after each change."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.log import TableKeys
from ismstream.config.sink import Sink
from ismstream.model.columns import SERIAL, columns_of, make_table, match_name
from ismstream.model.errors import Misconfigured
from ismstream.model.record_parts import OUT_PARTITION
from ismstream.model.routed import Route
from ismstream.model.table_changes import (
    ABOUT,
    COMMITTED_AT,
    DELETE,
    FLAG,
    INSERT,
    LSN,
    OLD,
    TRUNCATE,
    UNCHANGED,
    UPDATE,
    Columns,
    Mask,
    Numbers,
    TableInfo,
    about_names,
    chosen,
    info_of,
    joined,
    make_changes,
    old_rows,
    operations_of,
    own_names,
    serials_of,
    unchanged_in,
)

RouteRows = Callable[[Sink, pa.Table], Route]
Inputs = Callable[[str, Collection[str]], set[str]]  # those of some columns that an expression uses
MayHold = Callable[..., str]  # as `Evaluator.may_hold`
_ONLY_WHERE: dict[str, object] = {"conditions": {}, "date_formats": {}, "handler": None}


def needs_full(info: TableInfo, why: str) -> Misconfigured:
    return Misconfigured(why, f'At the source, run: alter table "{info.schema}"."{info.name}" replica identity full;')


class ChangeMapping:
    """An update that moves a row out of `where` becomes a delete, and one that moves it in an insert.

    Without whole old rows, a row counts as having been in unless what is known of it rules that out.
    """

    def __init__(self, sink: str, config: TableKeys, changes: pa.Table, inputs: Inputs, may_hold: MayHold) -> None:
        self._sink = sink
        self._may_hold = may_hold
        self._config = config
        self._changes = changes
        self._info = info_of(changes)
        self._names = names = own_names(changes)
        self._about = about = about_names(changes)
        given = config.written(names)
        self._copies = {target: match_name(text, names) for target, text in given.items()}
        self._uses = {
            target: {copied} if (copied := self._copies[target]) else inputs(text, [*names, *about])
            for target, text in given.items()
        }
        tested = (inputs(text, given) for text in config.conditions.values())
        self._where = inputs(config.where, [*names, *about]) if config.where else set()
        self._tested = self._where.union(*(self._uses[target] for some in tested for target in some))

    @property
    def may_lack(self) -> set[str]:
        """The columns that it cannot do without in an update, although the log may leave them out."""
        if self._info.is_full or self._info.is_polled:
            return set()
        mixed = set().union(*(used for used in self._uses.values() if len(used) > 1))
        return (set(self._names) if self._where - set(self._info.key) else self._tested | mixed) - set(self._info.key)

    @property
    def _known(self) -> list[str]:
        """The columns of an old row. A polled one is taken to have had those that its key in the sink is made of."""
        if self._info.is_full or (self._info.is_polled and self._config.handler):
            return self._names
        own = (match_name(name, self._uses) for name in self._config.key if self._info.is_polled)
        used = {name for target in own for name in self._uses.get(target or "", ())}
        return [name for name in self._names if name in self._info.key or name in used]

    def _of_old_rows(self) -> TableKeys:
        """The mapping, as far as an old row's values are known."""
        config, known = self._config, {*self._known, *self._about}
        if self._info.is_full:
            return config.model_copy(update={"conditions": {}})
        if config.handler and self._info.is_polled:
            return config.model_copy(update={"conditions": {}, "where": None})
        if config.handler:
            raise needs_full(
                self._info, f"the handler of the sink {self._sink} needs the old rows of {self._info.label}"
            )
        given = config.written(self._names)
        columns = {target: text for target, text in given.items() if self._uses[target] <= known} or {SERIAL: SERIAL}
        formats = {name: pattern for name, pattern in config.date_formats.items() if match_name(name, columns)}
        unknown = frozenset(self._where - {*self._info.key, *self._about})
        where = self._may_hold(config.where, unknown) if unknown else config.where
        return config.with_only(columns).model_copy(update={"conditions": {}, "date_formats": formats, "where": where})

    def _key(self, after: list[str], before: list[str]) -> tuple[str, ...]:
        """The sink's own, or the source's under its new names. None if `columns` leaves a part of that out."""
        if not self._config.key:
            copies = (
                {name: name for name in after} if self._config.handler and not self._config.columns else self._copies
            )
            key = [next((new for new, old in copies.items() if old == name), "") for name in self._info.key]
            return tuple(key) if all(key) else ()
        key = self._config.key_among(after)
        if lacking := [name for name in key if name not in before and not self._info.is_full]:
            raise needs_full(self._info, f"the key of the sink {self._sink} has {lacking[0]}, which a delete lacks")
        return tuple(key)

    def _unchanged(self, rejected: dict[int, str]) -> dict[str, Mask]:
        """A result of nothing but unchanged values is unchanged. One that also needs others cannot be had."""
        source, found = unchanged_in(self._changes), {}
        none = np.zeros(self._changes.num_rows, np.bool_)
        lacking = {name: mask for name, mask in source.items() if name in self._tested}
        for target, used in self._uses.items():
            if used & source.keys():
                found[target] = np.logical_and.reduce([source.get(name, none) for name in used])
                for name in used & source.keys():
                    lacking[name] = lacking.get(name, none) | (source[name] & ~found[target])
        for name, mask in lacking.items():
            why = needs_full(self._info, f"the mapping needs {name}, a large value that the log has left out")
            rejected |= dict.fromkeys(np.flatnonzero(mask).tolist(), str(why))
        return found

    def apply(self, route: RouteRows) -> tuple[pa.Table, dict[int, str]]:
        """The changes as the sink gets them, and why it refuses some, by their serials."""
        changes, operations, rejected = self._changes, operations_of(self._changes), dict[int, str]()
        unchanged, about = self._unchanged(rejected), columns_of(changes.select(self._about))

        if not (self._info.is_full or self._config.is_raw) and self._uses.get(OUT_PARTITION, set()) - {
            *self._known,
            *self._about,
        }:
            why = needs_full(self._info, "a delete lacks the columns of `partition`, and would miss its row's records")
            rejected |= dict.fromkeys(np.flatnonzero(operations == DELETE).tolist(), str(why))

        def mapped(config: TableKeys, rows: pa.Table, mask: Mask) -> tuple[pa.Table, Numbers]:
            """With each change's place among the results, or -1."""
            mask[list(rejected)] = False
            places, found = np.flatnonzero(mask), np.full(len(mask), -1)
            rows = chosen(make_table([*about, *columns_of(rows)]), places)
            done = route(config, rows)
            picked = places if done.picked is None else places[np.asarray(done.picked)]
            if len(np.unique(picked)) < len(picked):
                raise Misconfigured(
                    f"the handler {config.handler} made several rows of one change", "Return one at most."
                )
            rejected.update({int(places[row]): why for row, why in done.rejected.items()})
            found[picked] = np.arange(len(picked))
            return done.apply(rows), found

        after, new = mapped(self._config, changes.select(self._names), operations < DELETE)
        known, had_row = old_rows(changes, self._known), (operations == UPDATE) | (operations == DELETE)
        before, old = mapped(self._of_old_rows(), known, had_row)
        after = after if after.num_columns else before[:0]  # A handler is not called without rows.
        operations = np.where(operations == UPDATE, np.select([new < 0, old < 0], [DELETE, INSERT], UPDATE), operations)
        is_kept = np.select([operations < DELETE, operations == DELETE], [new >= 0, old >= 0], True)
        # A `where` on nothing but the change itself also decides on the source's truncates. A load's is never left out.
        is_load = np.asarray(pc.and_(changes[LSN].is_valid(), changes[COMMITTED_AT].is_null()))
        if (
            self._config.where
            and self._where <= {*self._about}
            and (asked := (operations == TRUNCATE) & ~is_load).any()
        ):
            bare = self._config.with_only({SERIAL: SERIAL}).model_copy(update=_ONLY_WHERE)
            is_kept &= ~asked | (mapped(bare, known, asked.copy())[1] >= 0)
        is_kept[list(rejected)] = False
        kept, key = (
            np.flatnonzero(is_kept),
            self._key(after.column_names, before.column_names) if after.num_columns else (),
        )
        operations, new, old = operations[kept], new[kept], np.where(old[kept] < 0, -1, old[kept] + after.num_rows)
        main, has_old = np.where(new < 0, old, new), bool((operations == UPDATE).any())
        olds = {name: array for name, _, array in columns_of(before)}
        columns: Columns = []
        extra: Columns = []
        for name, type_, array in columns_of(after):
            both = joined([array, olds.get(name, pa.nulls(before.num_rows, array.type))])
            columns.append((name, type_, _taken(both, main)))
            if has_old and (self._info.is_full or name in key):
                extra.append((OLD + name, type_, _taken(both, np.where(old < 0, main, old))))
            if name in unchanged:
                extra.append((UNCHANGED + name, FLAG, pa.array(unchanged[name][kept] & (new >= 0))))
        commits = [array.take(pa.array(kept)) for _, _, array in about[2 : len(ABOUT)]]
        serials = serials_of(changes)
        result = make_changes(self._mapped_info(key), serials[kept], operations, commits, [*columns, *extra])
        return result, {int(serials[place]): why for place, why in rejected.items()}

    def _mapped_info(self, key: tuple[str, ...]) -> TableInfo:
        """The names in `columns` are the user's, and do not follow the source's."""
        info, config = self._info, self._config
        own = {name.casefold() for name in (*(config.columns or ()), *config.omit)}
        followed = info.former.items() if config.copies_others and not config.handler else ()
        former = {old: new for old, new in followed if old.casefold() not in own}
        retyped = tuple(target for target, copied in self._copies.items() if copied in info.retyped)
        return replace(info, key=key, former=former, retyped=retyped)


def _taken(array: pa.Array, places: Numbers) -> pa.Array:
    return array.take(pa.array(places, mask=places < 0))
