"""Pairs source connectors with the sink connectors of their topics, converts each, and lists what is left over."""

import re
from copy import deepcopy

from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.debezium_source import HasTopics, convert_debezium_source
from ismstream.operations.connect.jdbc_source import convert_jdbc_source
from ismstream.operations.connect.result import Conversion
from ismstream.operations.connect.sink_alone import convert_sink_alone

# They tune Connect itself, and nothing stands in for them because nothing needs to.
_NEEDLESS = re.compile(
    r"name|connector\.class|tasks\.max|(key|value|header)\.converter.*|topic\.creation\..*|validate\.non\.null|"
    r"numeric\.(precision\.)?mapping|dialect\..*|quote\.(sql\.)?identifiers|table\.types|table\.poll\.interval\.ms|"
    r"connection\.(attempts|backoff\.ms|pool\..*)|max\.retries|retry\.backoff\.ms|batch\.size|errors\.(log|retry)\..*|"
    r"timestamp\.delay\.interval\.ms|poll\.interval\.ms|max\.(batch|queue)\.size.*|heartbeat\..*|database\.server\.id|"
    r"(schema\.history\.internal|database\.history).*|include\.schema\.changes|publication\.autocreate\.mode|"
    r"snapshot\.(fetch\.size|max\.threads|locking\.mode|lock\.timeout\.ms|delay\.ms)|slot\.(max\.retries|retry\..*)|"
    r"use\.reduction\.buffer|flush\..*|status\.update\.interval\.ms|database\.allowPublicKeyRetrieval|"
    r"(consumer|producer)\.override\.(max\.poll\..*|batch\.size|linger\.ms|compression\.type|.*fetch\..*)"
)
# They say how values are written in a topic, which a table that is written from the log never sees.
_OF_RECORDS = re.compile(
    r"(decimal|binary|interval|hstore)\.handling\.mode|time\.precision\.mode|tombstones\.on\.delete"
)
_KINDS = ("JdbcSourceConnector", "JdbcSinkConnector", "PostgresConnector", "MySqlConnector", "MariaDbConnector")


def convert(connectors: list[Connector], has_topics: HasTopics = lambda _: True) -> Conversion:
    """Of all that Connect has listed, one that cannot be converted is left to it. One that was given is refused."""
    conversion, fed, left = Conversion(), list[Connector](), list[Connector]()
    sinks = [one for one in connectors if one.kind == "JdbcSinkConnector"]
    for connector in sorted(connectors, key=lambda one: one in sinks):
        before = deepcopy(conversion, {id(one): one for one in connectors})
        own: list[Connector] = []
        try:
            if connector.kind not in _KINDS:
                raise WrongCall(f"{connector.name} is a {connector.kind}", f"Only {', '.join(_KINDS)} are converted.")
            if connector.kind == "JdbcSourceConnector":
                fed += (own := convert_jdbc_source(conversion, connector, sinks))
            elif connector not in sinks:
                fed += (own := convert_debezium_source(conversion, connector, sinks, has_topics))
                connector.used |= {key for key in connector.settings if own and _OF_RECORDS.fullmatch(key)}
            elif connector not in fed:
                convert_sink_alone(conversion, connector)
            elif others := [topic for topic in connector.names("topics") if topic not in connector.offered]:
                conversion.differs(
                    connector,
                    f"its topics {', '.join(others)}, which no source here writes. Convert it alone for those",
                )
        except WrongCall as error:
            if not connector.is_listed:
                raise
            conversion = before
            conversion.notes.append(f"the whole connector, since {error}")
            left.append(connector)
        else:
            conversion.notes += [
                f"{connector.name}: its topics are no longer written. If others read them, add a sink with `topic`"
            ] * bool(own)
    for connector in (one for one in connectors if one not in left):
        unknown = [
            key
            for key, value in connector.settings.items()
            if value and key not in connector.used and not _NEEDLESS.fullmatch(key)
        ]
        conversion.notes += [f"{connector.name}: {key}" for key in unknown]
        connector.changes_data |= bool(unknown)  # Nobody can say that it does not.
    for name, service in conversion.services.items():
        if any(connector.changes_data for connector in conversion.users[name]):
            conversion.services[name] = {"enabled": False, **service}
    conversion.notes, conversion.steps = list(dict.fromkeys(conversion.notes)), list(dict.fromkeys(conversion.steps))
    return conversion
