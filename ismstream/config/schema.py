"""JSON Schemas for editors. They take all that the loader takes, and leave the finer rules to it."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault

from ismstream.config.batch import BatchService
from ismstream.config.custom import CustomService
from ismstream.config.descriptions import descriptions
from ismstream.config.log import LogService
from ismstream.config.mask import Mask
from ismstream.config.project import Settings
from ismstream.config.service import Service
from ismstream.config.timestamp import TimestampService
from ismstream.config.topic import DebeziumService, TopicService
from ismstream.config.values import Section

_SCALAR: JsonSchemaValue = {"type": ["string", "number", "boolean"]}
_DRAFT = "https://json-schema.org/draft/2020-12/schema"


class _AsWritten(GenerateJsonSchema):
    """The loader reads every value as text, which may hold a variable, and many sections have a short form."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return dict(_SCALAR)

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), {"type": "string"}]}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["string", "number"]}

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["boolean", "string"]}

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [{"enum": schema["expected"]}, {"type": "string", "pattern": r"[A-Z$-]"}, {"type": "boolean"}]}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        inner = self.generate_inner(schema["schema"])
        is_of_model = getattr(schema["function"]["function"], "__self__", None) is not None
        is_loose = schema["schema"]["type"] != "literal" and not is_of_model
        return {"anyOf": [inner, _SCALAR, {"type": "null"}]} if is_loose else inner

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        found, section = super().model_schema(schema), schema["cls"]
        for key, text in descriptions(section).items():
            found["properties"][key]["description"] = text
        is_short = any("from_short_form" in vars(base) for base in section.__mro__ if base is not Section)
        return {**found, "type": ["object", *_SCALAR["type"], *["null"] * (section is Mask)]} if is_short else found

    def get_default_value(self, schema: Any) -> Any:
        default = super().get_default_value(schema)
        return default if isinstance(default, str | int) else NoDefault

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_AsWritten)


def _says(key: str, word: str) -> dict[str, Any]:
    pattern = "".join(f"[{letter.upper()}{letter}]" for letter in word)
    return {"properties": {key: {"pattern": f"^{pattern}$"}}, "required": [key]}


def _in_source(condition: dict[str, Any]) -> dict[str, Any]:
    return {"properties": {"source": condition}, "required": ["source"]}


def topic_schema() -> dict[str, Any]:
    reads_topic = {"required": ["topic"]}
    conditions: dict[type[Service], dict[str, Any]] = {
        BatchService: _says("kind", "batch"),
        LogService: _in_source(_says("follow", "log")),
        TimestampService: _in_source(_says("follow", "timestamp")),
        DebeziumService: _in_source({"allOf": [reads_topic, _says("format", "debezium")]}),
        TopicService: _in_source(reads_topic),
        CustomService: _in_source({"required": ["follow"], "not": _says("follow", "serial")}),
    }
    whole = _schema(Service)
    definitions = whole.pop("$defs")
    for model, condition in reversed(conditions.items()):
        definitions |= (own := _schema(model)).pop("$defs")
        whole = {"if": condition, "then": own, "else": whole}
    return {"$schema": _DRAFT, "title": "An ismstream topic config", **whole, "$defs": definitions}


def project_schema() -> dict[str, Any]:
    return {"$schema": _DRAFT, **_schema(Settings), "title": "ismstream.yaml"}
