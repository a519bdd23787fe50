"""The configuration's JSON Schema, which gives editors completion and early warnings."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from gateway.config.model import ConfigFile
from gateway.config.settings import Address


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        return str(dft) if isinstance(dft, Address) else super().encode_default(dft)

    def model_schema(self, schema: core_schema.ModelSchema) -> dict[str, Any]:
        section = schema["cls"]
        whole = super().model_schema(schema)
        del whole["title"]
        for setting in whole["properties"].values():
            if setting.get("default") in (None, [], {}):
                setting.pop("default", None)
        if section.required:
            whole["required"] = list(section.required)
        if section.shorthand:
            return {"anyOf": [whole, whole["properties"][section.shorthand]]}
        return whole


def json_schema_text() -> str:
    schema = ConfigFile.model_json_schema(schema_generator=_Generator)
    heading = {"$schema": _Generator.schema_dialect, "title": "Weir configuration"}
    schema["patternProperties"] = {r"^(x-|\$schema$)": {}}
    return json.dumps(heading | schema, indent=2, ensure_ascii=False) + "\n"
