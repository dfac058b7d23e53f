"""From a connector's JDBC connection to a system. No password is copied."""

import re
from typing import Any
from urllib.parse import quote

from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector

_PLACE = r"(?P<host>[\w.-]+|\[[\da-fA-F:]+\])(?P<port>:\d+)?"
_URLS = {
    "postgresql": rf"postgresql://{_PLACE}/(?P<database>[^?]+)",
    "mysql": rf"(?:mysql|mariadb)://{_PLACE}/(?P<database>[^?]+)",
    "mssql": rf"sqlserver://{_PLACE}(?=.*;database(?:Name)?=(?P<database>[^;]+))",
    "oracle": rf"oracle:thin:@(?://)?{_PLACE}(?P<kind>[/:])(?P<database>[^?]+)",
    "db2": rf"db2://{_PLACE}/(?P<database>[^:;]+)",
    "informix": rf"informix-sqli://{_PLACE}/(?P<database>[^:;]+)",
}
# The last three only tune a JDBC driver.
_KNOWN = {
    "user",
    "password",
    "databasename",
    "database",
    "rewritebatchedinserts",
    "rewritebatchedstatements",
    "usebulkstmts",
}


def system_of(connector: Connector, notes: list[str]) -> tuple[str, dict[str, Any]]:
    """Its name, and its entry in ismstream.yaml."""
    url = connector.take("connection.url").removeprefix("jdbc:") or _of_debezium(connector)
    if url.startswith("sqlite:"):
        file = url.removeprefix("sqlite:").partition("?")[0]
        return _name(file.rpartition("/")[2].partition(".")[0]), {"url": f"sqlite:///{file}"}
    matches = ((scheme, re.match(pattern, url, re.IGNORECASE)) for scheme, pattern in _URLS.items())
    scheme, found = next(((scheme, found) for scheme, found in matches if found), ("", None))
    if found is None:
        remedy = "Write it like jdbc:postgresql://host:5432/name, with one host and no placeholder."
        raise WrongCall(f"{connector.name}: its connection.url is not understood", remedy)
    options = {key.lower(): value for key, value in re.findall(r"[?&;:](\w+)=([^&;]*)", url)}
    user = connector.take("connection.user", "connection.username", "database.user") or options.get("user", "")
    name, database = _name(found["database"]), quote(found["database"], "")
    path = f"?service_name={database}" if found.groupdict().get("kind") == "/" else database
    if scheme == "postgresql" and "sslmode" in options:
        path += f"?sslmode={quote(options.pop('sslmode'))}"
    path += "?driver=ODBC+Driver+18+for+SQL+Server" * (scheme == "mssql")
    if left := sorted(options.keys() - _KNOWN):
        connector.changes_data |= any(re.search("schema|zone|encoding|zerodate", option) for option in left)
        notes.append(
            f"{connector.name}: the options {', '.join(left)} of connection.url. Add the driver's own to the URL"
        )
    if user.startswith("${"):
        notes.append(f"{connector.name}: the user comes from a config provider. Put it into the URL of {name}")
        user = ""
    system = {"url": f"{scheme}://{quote(user, '')}{'@' * bool(user)}{found['host']}{found['port'] or ''}/{path}"}
    has_password = connector.take("connection.password", "database.password") or "password" in options
    return name, system | ({"password": True} if has_password else {})


def _of_debezium(connector: Connector) -> str:
    host, port = connector.take("database.hostname"), connector.take("database.port")
    mode = connector.take("database.sslmode") if connector.dialect == "postgresql" else ""
    place = f"{host}{':' * bool(port)}{port}/{connector.take('database.dbname') or 'mysql'}"
    return f"{connector.dialect}://{place}" + f"?sslmode={mode}" * bool(mode)


def _name(database: str) -> str:
    return re.sub(r"\W", "_", database, flags=re.ASCII).lower() or "db"
