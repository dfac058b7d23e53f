"""The console's sessions that were signed out before their time, which every host must then refuse."""

from sqlalchemy import delete, select

from ismstream.state.database import StateDatabase
from ismstream.state.tables import ended_sessions


def end_session(database: StateDatabase, id_: str, expires: float) -> None:
    with database.writing() as connection:
        connection.execute(delete(ended_sessions).where(ended_sessions.c.expires < database.now - 3600))
        connection.execute(database.insert(ended_sessions).values(id=id_, expires=expires).on_conflict_do_nothing())


def ended(database: StateDatabase) -> set[str]:
    with database.reading() as connection:
        return set(connection.scalars(select(ended_sessions.c.id)))
