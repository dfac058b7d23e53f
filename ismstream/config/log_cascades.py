"""Whether a sink's keys let it repeat the cascades that a log leaves out."""

import re
from collections.abc import Sequence

from ismstream.config.log import TableKeys
from ismstream.model.cascades import Reference, Step


def copied_as(config: TableKeys, name: str) -> str | None:
    """The target's column that holds a source column's values as they are."""
    given = config.columns or {name: name}
    computed = {one.casefold() for one in (*config.functions, *config.date_formats)}
    copies = (target for target, text in given.items() if text.strip(' "').casefold() == name.casefold())
    return next((target for target in copies if target.casefold() not in computed), None)


def _left_out(config: TableKeys, names: Sequence[str]) -> str | None:
    return next((f"has no plain copy of the column {name}" for name in names if not copied_as(config, name)), None)


def cannot_apply(config: TableKeys, step: Step) -> str | None:
    """Why a table's sink cannot find and change the rows. The sink and the table stand around the answer."""
    if not config.is_mirror:
        return f"writes {'a history' if config.writes_table else f'a {config.kind}'}"
    if config.handler:
        return "has a handler for the rows"
    for name in step.sets:
        others = (text for target, text in (config.columns or {}).items() if target != copied_as(config, name))
        if any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.I) for text in (config.where or "", *others)):
            return f"computes with the column {name}"
    return _left_out(config, step.reference.columns)


def cannot_pass(config: TableKeys, following: Reference) -> str | None:
    """Why the rows that a further foreign key refers to cannot all be found in a table's mirror."""
    return "takes only some rows" if config.where else _left_out(config, following.parent_columns)
