"""One entry of `post_tasks`."""

import re
import shlex
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, SecretStr, model_validator

from ismstream.config.values import AnyCase, Duration, Encoding, FilePattern, HandlerName, Section, Text, TopicName
from ismstream.model.dialects import traits_of
from ismstream.model.parameters import OF_TASK, check_known, used_in

_MESSAGE = ("message", "message_handler")
_SETTINGS = {
    "sql": ("system", "afterwards"),
    "procedure": ("system", "afterwards"),
    "command": ("system", "timeout"),
    "url": ("method", "headers", "timeout", *_MESSAGE),
    "topic": _MESSAGE,
    "file": ("system", "content", "encoding"),
    "handler": (),
}
_SHELL_WORDS = {"|", "||", "&&", "&", ";", ">", ">>", "<", "2>&1"}


def _arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        words = shlex.split(value)
    except ValueError:
        raise ValueError("a quote in the command is not closed") from None
    if signs := _SHELL_WORDS.intersection(shlex.split(value, posix=False)):
        raise ValueError(f"no shell reads the command, so {min(signs)} would be an argument. Put it into a script")
    return words


def _http(url: SecretStr) -> SecretStr:
    if not re.fullmatch(r"https?://[^\s/?#]+([/?]\S*)?", url.get_secret_value(), re.IGNORECASE):
        raise ValueError("write a URL like https://host/path, with parameters only after the host")
    return url


def _header(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[ -~]*", value.get_secret_value()):
        raise ValueError("a header holds printable ASCII only")
    return value


class PostTask(Section):
    known: ClassVar[tuple[str, ...] | None] = OF_TASK  # None where a request can add parameters

    sql: Text | None = None
    """One SQL statement to run in `system`."""
    procedure: Text | None = None
    """A stored procedure to call in `system`, such as `note_load(#END_SEQ#)`."""
    command: Annotated[list[str], BeforeValidator(_arguments), Field(min_length=1)] | None = Field(None, repr=False)
    """A program to run here, or over SSH in `system`. No shell reads it."""
    url: Annotated[SecretStr, AfterValidator(_http)] | None = None
    """An address to send an HTTP request to."""
    topic: TopicName | None = None
    """A Kafka topic to send a message to."""
    file: FilePattern | None = None
    """The name of a file to write in `system`."""
    handler: HandlerName | None = None
    """A Python function to call with the parameters."""
    system: Text | None = None
    """The entry of `systems` in which the task runs."""
    sink: Text | None = None
    """Takes the file, table and count from this sink, and passes over blocks without rows for it."""
    when: Annotated[Literal["always", "end_reached"], AnyCase] = "always"
    """Whether it runs for every block, or only at the end of a period."""
    afterwards: bool = False
    """Runs SQL after the block's commit, at least once, and not inside it."""
    timeout: Duration = Field(default=60.0, gt=0)
    """How long a command or an HTTP request may take."""
    method: Annotated[Literal["post", "put", "patch", "get", "delete"], AnyCase] = "post"
    """The HTTP method."""
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Annotated[SecretStr, AfterValidator(_header)]] = (
        Field(default_factory=dict)
    )
    """Further HTTP headers."""
    message: JsonValue = None
    """The body of the request or message: a map, sent as JSON, or a text. Without it, all parameters."""
    message_handler: HandlerName | None = None
    """A Python function that gets the message and the parameters, and returns what is sent."""
    content: str = ""
    """The text of the file."""
    encoding: Encoding = "utf-8"
    """The encoding of the file."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if len(kinds := [kind for kind in _SETTINGS if getattr(self, kind)]) != 1:
            raise ValueError(f"a task has exactly one of {', '.join(_SETTINGS)}")
        # The other kinds run afterwards anyway, and may say so.
        allowed = {kinds[0], "sink", "when", *_SETTINGS[kinds[0]], *["afterwards"] * self.afterwards, "each_attempt"}
        if idle := sorted(self.model_fields_set - allowed):
            raise ValueError(f"{idle[0]} has no effect with {kinds[0]}. Remove it")
        if self.system is None and kinds[0] in ("sql", "procedure", "file"):
            raise ValueError(f"{kinds[0]} needs a system")
        if self.command and used_in(self.command[0]):
            raise ValueError("a parameter may be an argument, not the program")
        check_known(self.parameters, self.known or self.parameters)
        if self.when == "end_reached" and "TGT_FILE_NAME" in self.parameters:
            raise ValueError("the end of a period makes no file, so it has no #TGT_FILE_NAME#. Name it with #PROC_DT#")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in _SETTINGS if getattr(self, kind))

    @property
    def is_sql(self) -> bool:
        return bool(self.sql or self.procedure)

    @property
    def in_commit(self) -> bool:
        return self.is_sql and not self.afterwards

    @property
    def parameters(self) -> set[str]:
        """Those that it uses outside SQL."""
        hidden = [secret.get_secret_value() for secret in (self.url, *self.headers.values()) if secret]
        return used_in(" ".join([*(self.command or ()), *hidden, str(self.message), self.file or "", self.content]))

    @property
    def fingerprint(self) -> str:
        """What it does. A longer timeout or a new token in a header makes no other task of it."""
        url = self.url.get_secret_value() if self.url else ""
        return self.model_dump_json(exclude_unset=True, exclude={"timeout", "each_attempt"}) + url

    def statement(self, dialect: str) -> str:
        if self.procedure is None:
            return str(self.sql)
        call = re.sub(r"^(call|exec(ute)?( +procedure)?)\s+", "", self.procedure.strip("; \t\r\n"), flags=re.IGNORECASE)
        name, _, arguments = call.partition("(")
        return traits_of(dialect).call.format(name=name, arguments=arguments.removesuffix(")"))
