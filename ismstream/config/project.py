"""ismstream.yaml, and the project that it makes with its topic configs."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, SecretStr, ValidationInfo, field_validator, model_validator
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from ismstream.config.agent import Agent, AgentLink
from ismstream.config.batch import BatchService
from ismstream.config.console import Console
from ismstream.config.service import Parallel, Service
from ismstream.config.stores import StoreSystem
from ismstream.config.values import Duration, Identifier, Section, Text, switch
from ismstream.model.dialects import DIALECTS, Dialect, traits_of
from ismstream.model.errors import WrongCall

DEFAULT_STATE = "sqlite:///.ismstream/state.db"
_PRUNE_SECONDS = 600.0
_SCHEMES = {scheme: dialect for name, dialect in DIALECTS.items() for scheme in (name, *dialect.aliases)}


def database_url(text: str, folder: Path) -> URL:
    """Parse a URL. No error repeats it, because it may hold a password."""
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ValueError("this is not a database URL. Write it like postgresql://user@host:5432/name") from None
    if "@" in f"{url.host}" or (url.password and "@" in f"{url.database}"):
        raise ValueError("the URL has a second @. Write it as %40, or give the password as `password`")
    scheme, _, driver = url.drivername.lower().partition("+")
    known = _SCHEMES.get(scheme)
    if known is None or not (known.replaces_driver or driver in ("", known.driver.partition("+")[2])):
        return _plain_url(url.set(drivername=url.drivername.lower()))
    url = url.set(drivername=known.driver)
    if not known.is_file:
        if not url.database and known.replaces_driver:
            raise ValueError(f"the URL names no database. Add it after the host, as in {scheme}://user@host/name")
        return url
    if url.database in (None, "", ":memory:") or url.host or url.query:
        raise ValueError("SQLite needs just a file: sqlite:///relative.db or sqlite:////absolute.db")
    return url.set(database=str((folder / str(url.database)).resolve()))


def _plain_url(url: URL) -> URL:
    remedy = f"Use one of {', '.join(_SCHEMES)}, file, ftp, ftps, sftp, ssh, kafka, or install a SQLAlchemy dialect"
    try:
        dialect = url.get_dialect()
    except NoSuchModuleError:
        raise ValueError(f"{url.drivername}:// is not supported. {remedy}") from None
    if dialect.is_async:
        raise ValueError(f"{url.drivername}:// is for asyncio. Write the scheme as {url.get_backend_name()}://")
    return url


class System(Section):
    url: SecretStr
    """The database, such as `postgresql://user@host/db`, `mysql://user@host/db` or `sqlite:///file.db`."""
    password: SecretStr | None = None
    """Replaces the password in the URL."""
    timeout: Duration = Field(default=30.0, ge=1)
    """The longest that a statement may run or a transaction may idle."""
    checkpoint_table: Text = "ismstream_checkpoint"
    """The table in which a target keeps its sinks' checkpoints."""
    accept_row_security: bool = False
    """Reads a PostgreSQL source although row-level security may hide rows from its user."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"url": value}

    @field_validator("url")
    @classmethod
    def _normal_form(cls, url: SecretStr, info: ValidationInfo) -> SecretStr:
        folder = info.context["folder"] if info.context else Path.cwd()
        return SecretStr(database_url(url.get_secret_value(), folder).render_as_string(hide_password=False))

    @property
    def address(self) -> URL:
        url = make_url(self.url.get_secret_value())
        return url.set(password=self.password.get_secret_value()) if self.password else url

    @property
    def identity(self) -> tuple[URL, str]:
        """Systems that agree in this are one target, and share a transaction."""
        return self.address, self.checkpoint_table

    @property
    def dialect(self) -> str:
        """The kind of database; on the plain path, the URL's whole scheme."""
        url = self.address
        return next((name for name, known in DIALECTS.items() if known.driver == url.drivername), url.drivername)

    @property
    def traits(self) -> Dialect:
        return traits_of(self.dialect)


def _cluster(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "local":
        return None
    if not isinstance(value, dict) or not value.get("bootstrap.servers"):
        raise ValueError("write local, or librdkafka properties such as {bootstrap.servers: 'host:9092'}")
    return value


class Registry(Section):
    url: SecretStr
    """The address of a Confluent-compatible schema registry."""
    user: Text | None = None
    """The user for basic authentication."""
    password: SecretStr | None = None
    """The password for basic authentication."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"url": value}

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: SecretStr) -> SecretStr:
        if not re.fullmatch(r"https?://[^\s@]+", url.get_secret_value()):
            raise ValueError("write a URL like https://registry:8081, and give user and password beside it")
        return url


class ClusterSystem(Section):
    """Another Kafka cluster, whose topics a source reads. `kafka://host:9092` is short for it."""

    kafka: Annotated[dict[str, SecretStr], BeforeValidator(lambda value: _cluster(value) or _cluster(None))]
    """librdkafka properties with `bootstrap.servers`."""
    schema_registry: Registry | None = None
    """The registry of its records' schemas, if that is not the project's."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        if isinstance(value, dict):
            return "kafka" in value or "bootstrap.servers" in value
        return str(value).strip().lower().startswith("kafka://")

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"kafka": {"bootstrap.servers": str(value).strip()[len("kafka://") :].rstrip("/")}}

    @model_validator(mode="before")
    @classmethod
    def _properties_alone(cls, value: Any) -> Any:
        return {"kafka": value} if isinstance(value, dict) and "bootstrap.servers" in value else value


AnySystem = StoreSystem | ClusterSystem | System


def _system(value: Any, info: ValidationInfo) -> Section:
    kind = next(kind for kind in (ClusterSystem, StoreSystem, System) if kind.suits(value))
    return kind.model_validate(value, context=info.context)


class Settings(Section):
    kafka: Annotated[dict[str, SecretStr] | None, BeforeValidator(_cluster)] = None  # None: local
    """`local` for a broker of the project's own, or librdkafka properties with `bootstrap.servers`."""
    state: System = Field(default=DEFAULT_STATE, validate_default=True)
    """The database that keeps positions, the ledger and jobs: SQLite, or PostgreSQL for several hosts."""
    prefix: Identifier = "ismstream"
    """Begins the names of topics and groups. Projects that share a server need different ones."""
    systems: dict[Text, Annotated[AnySystem, PlainValidator(_system, json_schema_input_type=AnySystem)]] = Field(
        default_factory=dict
    )
    """The databases, places for files and other Kafka clusters that services refer to, by name."""
    parallel: Parallel = Parallel()
    """Defaults for the services that turn parallel mode on."""
    ignore_duplicates: bool = False
    """Every insert of the project passes over a row that repeats a unique value."""
    schema_registry: Registry | None = None
    """Where topic sinks register their schemas, and topic sources find theirs."""
    ledger_retention: Duration = 7 * 86400.0
    """How long applied blocks stay in the ledger, and so how far back a restored target can catch up."""
    agents: dict[Text, AgentLink] = Field(default_factory=dict)
    """The file-transfer agents that batch services may use, by name."""
    agent: Agent | None = None
    """Makes this project a file-transfer agent, for `ismstream agent`."""
    console: Annotated[Console | None, BeforeValidator(switch)] = Console()
    """The address and the tokens of the console. `false` turns it off."""

    @model_validator(mode="after")
    def _state_is_supported(self) -> Self:
        if not self.state.traits.holds_state:
            raise ValueError("state: the state database must be SQLite or PostgreSQL")
        if self.state.given("checkpoint_table"):
            raise ValueError("state: checkpoint_table is an option of a system, not of the state database")
        return self

    @property
    def prune_interval(self) -> float:
        return min(_PRUNE_SECONDS, max(10.0, self.ledger_retention))

    def database(self, name: str | None) -> System:
        system = self.systems[str(name)]
        assert isinstance(system, System)
        return system

    def store(self, name: str | None) -> StoreSystem:
        system = self.systems[str(name)]
        assert isinstance(system, StoreSystem)
        return system

    def is_database(self, name: str | None) -> bool:
        return isinstance(self.systems.get(name or ""), System)

    def cluster(self, name: str | None) -> ClusterSystem | None:
        return system if isinstance(system := self.systems.get(name or ""), ClusterSystem) else None

    def is_store(self, name: str | None) -> bool:
        return isinstance(self.systems.get(name or ""), StoreSystem)


@dataclass(frozen=True)
class Project:
    folder: Path
    settings: Settings
    services: dict[str, Service]
    broken: dict[str, str] = field(default_factory=dict)  # what is wrong with each other topic config
    chosen: tuple[str, ...] = ()  # if it is limited to some services

    @property
    def home(self) -> Path:
        """Where ismstream keeps its own files."""
        return self.folder / ".ismstream"

    @property
    def local_parts(self) -> list[str]:
        """The settings that still have their default, which no other host can reach."""
        default_state = self.settings.state.address == database_url(DEFAULT_STATE, self.folder)
        return ["kafka"] * (self.settings.kafka is None) + ["state"] * default_state

    @property
    def needs_kafka(self) -> bool:
        return any(service.needs_kafka for service in self.services.values())

    def has_topic_config(self, name: str) -> bool:
        """A broken one counts."""
        return name in self.services or name in self.broken

    def service(self, name: str) -> Service:
        if name in self.broken and name not in self.services:
            raise WrongCall(self.broken[name])
        if name not in self.services:
            known = ", ".join(self.services) or "none"
            raise WrongCall(f"there is no service {name}", f"The services in topics/ are: {known}.")
        return self.services[name]

    def batch(self, name: str) -> BatchService:
        if not isinstance(service := self.service(name), BatchService):
            raise WrongCall(
                f"{name} follows its source all the time, and takes no jobs", "Start it with `ismstream run`."
            )
        return service

    def sinks(self, service: str, chosen: list[str] | None) -> list[str]:
        """The chosen sinks of a service, or all."""
        known = list(self.service(service).sinks)
        if unknown := [sink for sink in chosen or () if sink not in known]:
            raise WrongCall(f"{service} has no sink {unknown[0]}; it has {', '.join(known)}")
        return chosen or known

    def only(self, names: list[str]) -> "Project":
        services = {name: self.service(name) for name in names}
        return replace(self, services=services, broken={}, chosen=tuple(names)) if names else self

    def whole(self) -> "Project":
        if self.broken:
            raise WrongCall("\n".join(self.broken.values()))
        return self
