"""What PostgreSQL's catalog says about tables, types and queries."""

from abc import ABC
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ismstream.databases.postgresql import types as postgresql_types
from ismstream.databases.schema import Column, Index, Query, Table, spellings
from ismstream.databases.session import Session, Ties
from ismstream.model.columns import ColumnType
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.sqltext import PARAM

_NAME_BYTES = 63
_FIRST_USER_OID = 16384
# Printing each default would take time in proportion to the table's width. 1574 is the function nextval.
_COLUMNS = f"""
select attname, atttypid, atttypmod, not attnotnull, atthasdef or attidentity <> '', attgenerated <> '',
    attidentity = 'a', attidentity <> '' or coalesce(adbin::text like '%:funcid 1574 %', false),
    case when not collisdeterministic then attcollation::regcollation::text else '' end,
    case when attidentity <> '' then pg_get_serial_sequence(attrelid::regclass::text, attname) else (
        select min(refobjid::regclass::text) from pg_depend join pg_class s on s.oid = refobjid and relkind = 'S'
        where classid = 'pg_attrdef'::regclass and objid = d.oid) end
from pg_attribute left join pg_attrdef d on adrelid = attrelid and adnum = attnum
left join pg_collation c on c.oid = attcollation
where attrelid = {PARAM}::regclass and attnum > 0 and not attisdropped order by attnum
"""
# The table, its partitions, and the tables behind a view.
_TRAITS = f"""
with recursive reached (id) as (
    select {PARAM}::regclass::oid union select below from reached, lateral (
        select inhrelid from pg_inherits where inhparent = id union
        select refobjid from pg_rewrite r join pg_class v on v.oid = ev_class and relkind = 'v'
        join pg_depend on classid = 'pg_rewrite'::regclass and objid = r.oid
        where ev_class = id and refclassid = 'pg_class'::regclass) b (below))
select relkind = 'v', exists (select from pg_rewrite where ev_class = c.oid), row_security_active(c.oid),
    (select min(id::regclass::text) from reached join pg_class f on f.oid = id and f.relkind = 'f')
from pg_class c where oid = {PARAM}::regclass
"""
_DEFINITION = f"""
select md5(string_agg(concat_ws(' ', attname, atttypid, atttypmod), ',' order by attnum))
    || (select count(*) from pg_rewrite where ev_class = attrelid) || row_security_active(attrelid)
from pg_attribute where attrelid = {PARAM}::regclass and attnum > 0 and not attisdropped group by attrelid
"""
_STATE = f"""
select concat_ws(' ', attrelid, pg_relation_filenode(attrelid), seqrelid, seqcache),
    case when seqincrement > 0 and has_sequence_privilege(seqrelid, 'select, usage')
    then coalesce(pg_sequence_last_value(seqrelid), -9223372036854775807) end
from pg_attribute left join lateral (
    select refobjid from pg_attrdef d join pg_depend on classid = 'pg_attrdef'::regclass and objid = d.oid
    join pg_sequence on seqrelid = refobjid where adrelid = attrelid and adnum = attnum union all
    select objid from pg_depend where refclassid = 'pg_class'::regclass and refobjid = attrelid
    and refobjsubid = attnum and classid = 'pg_class'::regclass and deptype = 'i' limit 1) s (id) on true
left join pg_sequence on seqrelid = id where attrelid = {PARAM}::regclass and attname = {PARAM}
"""


class PostgresCatalog(Session, ABC):
    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        place = f"lower(nspname) = lower({PARAM})" if schema else "pg_table_is_visible(c.oid)"
        return self.rows(
            "select nspname, relname from pg_class c join pg_namespace n on n.oid = relnamespace "
            f"where relkind in ('r', 'p', 'v', 'm', 'f') and lower(relname) = lower({PARAM}) and {place}",
            name,
            *([schema] if schema else []),
        )

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        sql = f"{self.quote(schema)}.{self.quote(bare_name)}"
        definition = self.value(_DEFINITION, sql)
        columns = {}
        for row in self.rows(_COLUMNS, sql):
            column, oid, modifier, nullable, has_default, generated, fixed, numbered, collation, sequence = row
            type_ = self.column_type(oid, modifier)
            columns[column] = Column(
                name=column,
                type=type_,
                nullable=nullable,
                has_default=has_default,
                generated=generated,
                numbered=numbered,
                cast=self._bare(oid),
                collation=collation,
                custom=oid >= _FIRST_USER_OID and "other" in (type_.kind, type_.element),
                fixed=fixed,
                sequence=sequence or "",
            )
        [(is_view, rewritten, row_security, foreign)] = self.rows(_TRAITS, sql, sql)
        unsafe = foreign and f"{foreign} is a foreign table, whose server commits apart. Write to that server"
        return Table(
            name, sql, schema, bare_name, columns, unsafe, is_view, rewritten, row_security, _NAME_BYTES, definition
        )

    def definition(self, table: Table) -> object:
        return self.value(_DEFINITION, table.sql)

    def table_state(self, table: Table, column: str) -> tuple[str | None, int | None]:
        found = self.rows(_STATE, table.sql, column)
        return found[0] if found else (None, None)

    def cannot_create(self, name: str) -> str | None:
        schema, bare = spellings(name)[0]
        if len(bare.encode()) > _NAME_BYTES:
            return f"its name has more than {_NAME_BYTES} bytes. Choose a shorter one"
        place = f"pg_namespace where nspname = coalesce({PARAM}, current_schema)"
        if (may := self.value(f"select has_schema_privilege(oid, 'create') from {place}", schema)) is None:
            return f"there is no schema {schema or 'on the search path'}. Create it, or correct the name"
        return None if may else f"the user may not create tables in {schema or 'its schema'}. Grant it CREATE there"

    def indexes(self, table: Table) -> list[Index]:
        return [
            Index(tuple(columns), *traits)
            for columns, *traits in self.rows(
                "select array(select coalesce(attname::text, '') from unnest(indkey) with ordinality k(num, at) "
                "left join pg_attribute on attrelid = indrelid and attnum = num where at <= indnkeyatts "
                "order by at), indisunique and indimmediate and indpred is null, indisprimary, "
                "indisunique or indisexclusion "
                f"from pg_index where indrelid = {PARAM}::regclass and indisvalid",
                table.sql,
            )
        ]

    def reacts(self, table: Table) -> bool:
        return bool(
            self.value(
                f"with family as (select {PARAM}::regclass as id union select relid from pg_partition_tree({PARAM})) "
                "select exists (select from pg_trigger join family on tgrelid = id where not tgisinternal) "
                "or exists (select from pg_rewrite join family on ev_class = id) "
                "or exists (select from pg_constraint join family on conrelid = id "
                "where confrelid = conrelid or contype = 'x' or (condeferrable and contype <> 'f'))",
                table.sql,
                table.sql,
            )
        )

    def ties(self, table: Table) -> Ties:
        # Both ends of a foreign key have triggers of the server's own.
        family = f"select {PARAM}::regclass union select relid from pg_partition_tree({PARAM})"
        own = self.value(
            f"select bool_and(tgisinternal) from pg_trigger where tgrelid in ({family})", table.sql, table.sql
        )
        return "code" if table.rewritten or own is False else "keys" if own else "none"

    def replica_ties(self, table: Table) -> Ties:
        if self.cannot_be_replica():
            return self.ties(table)
        family = f"(select {PARAM}::regclass union select relid from pg_partition_tree({PARAM}))"
        still_acts = self.value(
            f"select exists (select from pg_trigger where tgrelid in {family} and tgenabled in ('A', 'R'))",
            table.sql,
            table.sql,
        )
        return "code" if still_acts or table.rewritten else "none"

    def cannot_be_replica(self) -> str | None:
        [(may, user)] = self.rows(
            "select case when current_setting('server_version_num')::int < 150000 "
            "then current_setting('is_superuser')::bool "
            "else has_parameter_privilege('session_replication_role', 'set') end, quote_ident(current_user)"
        )
        return None if may else f"grant set on parameter session_replication_role to {user};"

    def create_schema(self, name: str) -> None:
        if not self.value(f"select count(*) from pg_namespace where nspname = {PARAM}", name):
            self.execute(f"create schema if not exists {self.quote(name)}")

    def retyping(self, table: Table, name: str, type_: ColumnType) -> str | None:
        column, declared = self.quote(name), self.added_type(type_)
        return f"alter table {table.sql} alter {column} type {declared} using {column}::text::{declared}"

    def adding_labels(self, table: Table, name: str, labels: Sequence[str]) -> str | None:
        enum = table.columns[name].type.native.removesuffix("[]")
        literals = ("'" + label.replace("'", "''") + "'" for label in labels)
        return "; ".join(f"alter type {enum} add value if not exists {literal}" for literal in literals)

    def _bare(self, oid: int) -> str:
        """A type without its domain, whose size would make a cast cut text."""
        sql = f"select typbasetype, format_type(oid, -1) from pg_type where oid = {PARAM}"
        [(base, name)] = self.remembered(("bare", oid), lambda: self.rows(sql, oid))
        return self._bare(base) if base else str(name)

    def column_type(self, oid: int, modifier: int) -> ColumnType:
        def look_up() -> ColumnType:
            found = self.rows(
                f"select typname, format_type(oid, {PARAM}), typtype, typbasetype, typtypmod, "
                "case when typcategory = 'A' then typelem end, "
                "array(select enumlabel::text from pg_enum where enumtypid = t.oid order by enumsortorder) "
                f"from pg_type t where oid = {PARAM}",
                modifier,
                oid,
            )
            if not found:  # The log may name a type that has been dropped since.
                return ColumnType("text")
            [(name, native, sort, base, base_modifier, element, labels)] = found
            if sort == "d":
                return self.column_type(base, base_modifier)
            plain = postgresql_types.from_catalog(name, modifier, native)
            if element and native.endswith("[]"):
                inner = self.column_type(element, modifier)
                return replace(inner, kind="array", element=inner.kind, native=native)
            if name == "money":
                return replace(plain, scale=self.value("select scale(0::money::numeric)"))
            return replace(plain, kind="enum", labels=tuple(labels)) if sort == "e" else plain

        return self.remembered((oid, modifier), look_up)

    def _origins(self, table: int) -> dict[int, tuple[str, str]]:
        sql = (
            "select attnum, format('%I.%I', nspname, relname), attname from pg_attribute "
            "join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace "
            f"where attrelid = {PARAM}"
        )
        return {number: (name, column) for number, name, column in self.rows(sql, table)}

    def _origin(self, table: int, number: int) -> tuple[str, str] | None:
        return self.remembered(("origins", table), lambda: self._origins(table)).get(number) if table else None

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        return [self._own_type(type_) or postgresql_types.declaration(type_) for type_ in types]

    def _own_type(self, type_: ColumnType) -> str | None:
        """The source's own type, if this database has it or it is an enum that can be made here."""
        if type_.dialect != self.dialect or ";" in type_.native or "--" in type_.native:
            return None
        exists = f"select to_regtype({PARAM}) is not null"
        if type_.labels and not self.value(exists, type_.native):
            marks = ", ".join([PARAM] * len(type_.labels))
            with suppress(Misconfigured, BadRow):  # Its schema is missing, or another worker was first.
                self.execute(f"create type {type_.native.removesuffix('[]')} as enum ({marks})", *type_.labels)
        return type_.native if self.value(exists, type_.native) else None

    def result_columns(self, query: Query) -> list[Column]:
        with self.cursor(f"select * from ({query.sql}) ismstream_q limit 0", query.parameters) as cursor:
            result = cursor.pgresult
            return [
                Column(
                    result.fname(at).decode(),
                    self.column_type(result.ftype(at), result.fmod(at)),
                    origin=self._origin(result.ftable(at), result.ftablecol(at)),
                )
                for at in range(result.nfields)
            ]
