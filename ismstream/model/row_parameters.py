"""A job's parameters in a sink's expressions. Each travels as a column `#NAME#`, so its value never becomes SQL."""

import re
from collections.abc import Collection

import pyarrow as pa

from ismstream.model import sqltext
from ismstream.model.columns import ColumnType, columns_of, make_table
from ismstream.model.parameters import OF_JOB, Parameters, used_in

KNOWN_LATER = ("TGT_FILE_NAME", "FILE_SIZE", "DATA_COUNT", "PROC_END_TIME", "IDEMPOTENCY_KEY")
Constant = tuple[ColumnType, pa.Scalar]

# As `parameters.items_of` splits a list.
_ITEMS = r"""list_transform(string_split(replace({}, '\,', chr(31)), ','),
    lambda ismstream_item: replace(trim(ismstream_item), chr(31), ','))"""


def is_parameter(column: str) -> bool:
    return re.fullmatch(r"#\w+#", column) is not None


def used_by(text: str, known: Collection[str]) -> set[str]:
    """A word between two # that is not in upper case, and names no parameter, is plain text."""
    return {name for name in used_in(text) if name in known or f"#{name}#" in text}


def as_columns(text: str, names: Collection[str]) -> str:
    """The expression with a column in place of each of these parameters. Raises Misconfigured."""
    if not used_by(text, names):
        return text
    sql, used = sqltext.bind(text, "postgresql", {name: name for name in names}, spliced=())
    first, *rest = sql.split(sqltext.PARAM)
    for name, after in zip(used, rest, strict=True):
        is_list = name not in OF_JOB and re.search(r"\bin\s*\(\s*$", first, re.IGNORECASE) and re.match(r"\s*\)", after)
        if is_list:
            first, after = first.rstrip().removesuffix("("), after.lstrip().removeprefix(")")
        first += " " + (_ITEMS if is_list else "{}").format(f'"#{name}#"') + after
    return first.strip()


def constants(parameters: Parameters, names: Collection[str]) -> dict[str, Constant]:
    values = {name: parameters.get(name) for name in sorted(names)}
    return {
        name: (ColumnType("integer", 64), pa.scalar(value))
        if isinstance(value, int)
        else (ColumnType("text"), pa.scalar(value, pa.string()))
        for name, value in values.items()
    }


def with_constants(rows: pa.Table, values: dict[str, Constant]) -> pa.Table:
    if not values:
        return rows
    added = [(f"#{name}#", type_, pa.repeat(value, rows.num_rows)) for name, (type_, value) in values.items()]
    return make_table([*columns_of(rows), *added])


def without_constants(rows: pa.Table) -> pa.Table:
    return rows.select([at for at, name in enumerate(rows.column_names) if not is_parameter(name)])
