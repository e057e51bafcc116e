"""The JSON Schema of `lab.toml`, by which an editor completes, explains and checks it."""

import json
import tomllib
from importlib.resources import files
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from gatelab.store.folder import LAB_FILE
from gatelab.store.lab.schema import Lab

SCHEMA_FILE = "lab.schema.json"
DESCRIPTIONS = tomllib.loads(files(__package__).joinpath("descriptions.toml").read_text(encoding="utf-8"))

_TEXT = {"type": "string"}
# The other ways in which a value may be written, by the validator that takes them.
_ALSO_TAKES = {
    "_share": _TEXT,
    "_size": _TEXT,
    "_as_arguments": _TEXT,
    "_list_as_table": {"type": "array", "items": {"type": ["string", "number", "boolean"]}},
}


class _AsWritten(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        table = super().model_schema(schema)
        table.pop("description", None)  # a docstring is for the maintainer
        for owner in reversed(schema["cls"].__mro__):
            for key, text in DESCRIPTIONS.get(owner.__name__, {}).items():
                table["properties"][key]["description"] = text
        return table | {"additionalProperties": False}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        read, validator = super().function_before_schema(schema), schema["function"]["function"].__name__
        other = read["items"] if validator == "as_list" else _ALSO_TAKES.get(validator)
        return {"anyOf": [read, other]} if other else read

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        """A number is taken for a name, such as a column's or a group's."""
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        """TOML has no null."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema_text() -> str:
    # The draft that TOML editors know.
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | Lab.model_json_schema(schema_generator=_AsWritten), indent=2) + "\n"


def point_editors_at_schema(folder: Path) -> None:
    (folder / SCHEMA_FILE).write_text(schema_text(), encoding="utf-8")
    lab_file = folder / LAB_FILE
    lab_file.write_bytes(f"#:schema ./{SCHEMA_FILE}\n\n".encode() + lab_file.read_bytes())
