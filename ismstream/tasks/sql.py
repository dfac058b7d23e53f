"""SQL and stored procedures."""

from ismstream.config.task import PostTask
from ismstream.databases.session import Session
from ismstream.model import sqltext
from ismstream.model.dialects import traits_of
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import Parameters

_SAVEPOINT = "ismstream_task"


def run_sql(task: PostTask, parameters: Parameters, session: Session) -> None:
    statement = task.statement(session.dialect)
    # No driver but PostgreSQL's takes an integer beyond 64 bits.
    values = {name: str(v) if isinstance(v, int) and abs(v) >= 2**63 else v for name, v in parameters.items()}
    if lacking := [
        name for name in sqltext.placeholders(statement, session.dialect) & sqltext.SPLICED if not values.get(name)
    ]:
        raise Misconfigured(f"#{lacking[0]}# has no value", "It needs a source or a sink that names its table.")
    sql, bound = sqltext.bind(statement, session.dialect, values, lists=True)
    # MySQL lets a procedure end its caller's transaction, and says nothing.
    watched = task.in_commit and traits_of(session.dialect).commits_silently
    if watched:
        session.savepoint(_SAVEPOINT)
    session.execute_strictly(sql, *bound)
    try:
        if watched:
            session.release(_SAVEPOINT)
    except Misconfigured as error:
        raise Misconfigured(
            "it has ended the block's transaction, by COMMIT, ROLLBACK or DDL",
            "Set afterwards: true on it. If the targets then disagree, `task resend` lets them catch up.",
        ) from error
