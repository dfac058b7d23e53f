"""What the catalog says about the tables whose changes can be in the log."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ismstream.databases.log.tables import LogColumn, LogTable, Partition, parents_first
from ismstream.databases.session import Session
from ismstream.model.sqltext import PARAM

_OURS = "c.relkind in ('r', 'p', 'f') and c.relpersistence <> 't' and c.oid >= 16384"
# Only plain reads of the catalog, since its functions would not keep to a snapshot.
_RELATIONS = f"""
select c.oid, nspname, relname, format('%I.%I', nspname, relname), relkind, relpersistence, relreplident, relfilenode,
    (select inhparent from pg_inherits where inhrelid = c.oid and c.relispartition),
    (select p.oid || ' ' || coalesce(r.oid, s.oid, 0) from pg_publication p
     left join pg_publication_rel r on prpubid = p.oid and prrelid = c.oid
     left join pg_publication_namespace s on pnpubid = p.oid and pnnspid = relnamespace
     where pubname = {PARAM} and (puballtables or r.oid is not null or s.oid is not null)),
    (select indkey[0:indnkeyatts - 1] from pg_index where indrelid = c.oid and indisvalid and indimmediate
     and case relreplident when 'i' then indisreplident else indisprimary end),
    array(select confrelid from pg_constraint where conrelid = c.oid and contype = 'f'),
    relnatts
from pg_class c join pg_namespace n on n.oid = relnamespace where {_OURS} order by nspname, relname
"""
# Of an enum, or of an array or a domain of one.
LABELS = """array(select enumlabel::text from pg_type t join pg_enum e on enumtypid in (t.oid, typelem, typbasetype)
    where t.oid = {} order by enumsortorder)"""
_LABEL_IDS = LABELS.replace("enumlabel::text", "e.oid")
_COLUMNS = f"""
select attrelid, attgenerated, attname, attnum, atttypid, atttypmod, xmin::text,
    case when atthasmissing then (attmissingval::text::text[])[1] end,
    case when attcollation <> 0 then attcollation::regcollation::text else '' end,
    case when atttypid >= 16384 then array_to_string({_LABEL_IDS.format("atttypid")}, ' ') else '' end,
    case when atttypid >= 16384 then {LABELS.format("atttypid")} else '{{}}' end
from pg_attribute where attrelid = any({PARAM}::oid[]) and attnum > 0 and not attisdropped order by attnum
"""
_SUMMARY = f"""
select (select sum(hashtext(concat(c.oid, ' ', c.xmin))) from pg_class c where {_OURS}),
    (select sum(a.xmin::text::bigint) from pg_attribute a join pg_class c on c.oid = attrelid where {_OURS}),
    (select sum(xmin::text::bigint) from pg_index), (select sum(oid::bigint) from pg_publication_rel),
    (select sum(xmin::text::bigint) from pg_publication), (select sum(oid::bigint) from pg_publication_namespace),
    (select sum(hashtext(nspname)) from pg_namespace), (select sum(hashtext(concat(oid, enumlabel))) from pg_enum)
"""
_SENDS_GENERATED = 180_000  # the first version that does


class _Relation(NamedTuple):
    oid: int
    schema: str
    name: str
    sql: str
    kind: str
    persistence: str
    identity: str
    file: int
    parent: int | None
    membership: str | None
    key: list[int] | None
    refers_to: list[int]
    last_number: int


def summary(session: Session) -> object:
    """Far cheaper than `read_tables`, and another whenever that would give something else."""
    return session.rows(_SUMMARY)


def read_tables(session: Session, publication: str, is_wanted: Callable[[str, str], bool]) -> list[LogTable]:
    """Those for which `is_wanted(schema, name)` holds, each after the tables that it refers to."""
    relations = [_Relation(*row) for row in session.rows(_RELATIONS, publication)]
    below: dict[int | None, list[_Relation]] = defaultdict(list)
    for relation in relations:
        below[relation.parent].append(relation)

    def leaves(relation: _Relation, membership: str | None) -> Iterator[_Relation]:
        membership = membership or relation.membership
        yield from [relation._replace(membership=membership)] * (relation.kind != "p")
        for child in below[relation.oid]:
            yield from leaves(child, membership)

    roots = [one for one in below[None] if one.kind != "f" and is_wanted(one.schema, one.name)]
    parts = {root.oid: sorted(leaves(root, None), key=lambda leaf: leaf.oid) for root in roots}
    columns: dict[int, list[tuple[str, LogColumn]]] = defaultdict(list)
    for oid, generated, *facts, ids, labels in session.rows(
        _COLUMNS, [*parts, *(one.oid for own in parts.values() for one in own)]
    ):
        columns[oid].append((generated, LogColumn(*facts)._replace(label_ids=ids, labels=tuple(labels))))
    sent = ("", "s") if version_of(session) >= _SENDS_GENERATED else ("",)
    return parents_first([_table(root, parts[root.oid], columns, sent) for root in roots])


def version_of(session: Session) -> int:
    return session.remembered("version", lambda: int(session.value("show server_version_num")))


def _table(
    root: _Relation, leaves: list[_Relation], columns: dict[int, list[tuple[str, LogColumn]]], sent: tuple[str, ...]
) -> LogTable:
    def key_of(relation: _Relation) -> tuple[str, ...]:
        names = {column.number: column.name for _, column in columns[relation.oid]}
        return tuple(names[number] for number in relation.key or ())

    key, left_out = key_of(root), tuple(one.name for generated, one in columns[root.oid] if generated not in sent)

    def fault(leaf: _Relation) -> tuple[str, str] | None:
        alter, own = f"alter table {leaf.sql}", set(key_of(leaf))
        if leaf.kind == "f":
            return "it is a foreign table", f"alter table {root.sql} detach partition {leaf.sql};"
        if leaf.persistence == "u":
            return "it is unlogged", f"{alter} set logged;"
        if leaf.identity == "f":
            why = "it has a virtual column, so with REPLICA IDENTITY FULL its updates would fail once it is published"
            return (why, f"{alter} replica identity default;") if left_out and "s" in sent else None
        if leaf.identity == "n" or not key or own != set(key):
            return "it has neither a primary key nor a replica identity", f"{alter} replica identity full;"
        why = "its key is a generated column, which the log leaves out"
        return (why, f"{alter} replica identity full;") if own.intersection(left_out) else None

    defaults = {one.name: one.default for leaf in leaves for _, one in columns[leaf.oid] if one.default is not None}
    partitions = tuple(Partition(leaf.oid, leaf.sql, leaf.file, leaf.membership, fault(leaf)) for leaf in leaves)
    return LogTable(
        oid=root.oid,
        schema=root.schema,
        name=root.name,
        sql=root.sql,
        columns=tuple(one._replace(default=defaults.get(one.name)) for made, one in columns[root.oid] if made in sent),
        last_number=root.last_number,
        key=() if set(key) & set(left_out) else key,
        is_full=all(leaf.identity == "f" or fault(leaf) for leaf in leaves),
        partitions=partitions,
        parents=tuple(sorted(set(root.refers_to))),
        generated=left_out,
    )
