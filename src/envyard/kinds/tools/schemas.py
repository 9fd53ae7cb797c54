"""JSON schemas: put in the form that chat templates can show, and held against a model's arguments."""

import operator
import re
from collections.abc import Iterator
from typing import Any

from envyard.core.plain import dumps

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {"minLength": str, "maxLength": str, "minItems": list, "maxItems": list}


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def simplified(schema: Schema, definitions: Schema) -> Schema:
    """With references written out unless they are recursive, and a `type` beside each `enum`."""
    recursive: Schema = {}

    def visit(node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return [visit(each, within) for each in node] if isinstance(node, list) else node
        node = dict(node)
        if name := node.get("$ref", "").rpartition("/")[2]:
            if name not in within:
                del node["$ref"]
                return visit(definitions[name] | node, (*within, name))
            if name not in recursive:
                recursive[name] = {}
                recursive[name] = visit(definitions[name], (name,))
        node.pop("discriminator", None)  # whose mapping refers to the definitions
        for key in node.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
            node[key] = visit(node[key], within)
        if "properties" in node:
            node["properties"] = {key: visit(each, within) for key, each in node["properties"].items()}
        options = [each for each in node.get("anyOf", ()) if each != {"type": "null"}]
        if len(options) == 1 and "enum" in options[0] and "default" in node and node["default"] is None:
            node = options[0] | {key: value for key, value in node.items() if key != "anyOf"}
        if "enum" in node and "type" not in node:
            types = sorted({_type_of(value) for value in node["enum"]})
            node = {"type": types[0] if len(types) == 1 else types} | node
        return node

    simple: Schema = visit(schema, ())
    return simple | ({"$defs": recursive} if recursive else {})


def faults(value: Any, schema: Any, root: Schema, at: str = "$") -> Iterator[str]:
    """How a value breaks the schema's types, choices, bounds or required keys. Other keywords pass."""
    if not isinstance(schema, dict):
        yield from [f"`{at}` is not allowed"] * (schema is False)
        return
    if str(schema.get("$ref")).startswith("#"):
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key, {})
        yield from faults(value, target, root, at)
    for each in schema.get("allOf", ()):
        yield from faults(value, each, root, at)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        firsts = [next(faults(value, option, root, at), "") for option in options]
        yield from [", or ".join(firsts)] * all(firsts)
    if value is not None or not schema.get("nullable"):
        yield from (f"`{at}` must {need}" for need in _unmet(value, schema))
    if isinstance(value, dict):
        for key, item in value.items():
            own = schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
            yield from faults(item, own or "patternProperties" in schema or own, root, f"{at}.{key:.100}")
    elif isinstance(value, list):
        first = schema.get("prefixItems", ())
        for number, item in enumerate(value):
            own = first[number] if number < len(first) else schema.get("items")
            yield from faults(item, own, root, f"{at}[{number}]")


def _unmet(value: Any, schema: Schema) -> Iterator[str]:
    kind, wanted = _type_of(value), schema.get("type", [])
    is_number, wanted = kind in ("integer", "number"), [wanted] if isinstance(wanted, str) else wanted
    fitting = {kind, "number", *["integer"] * (value % 1 == 0)} if is_number else {kind}
    if wanted and fitting.isdisjoint(wanted) and {*wanted} <= {*_TYPES.values(), "null"}:
        yield f"be of type {' or '.join(wanted)}, not {kind}"
    if value not in (choices := [schema["const"]] if "const" in schema else schema.get("enum", [value])):
        yield f"be one of {dumps(choices).decode()}"
    for key, holds in _BOUNDS.items():
        if is_number and type(schema.get(key)) in (int, float) and not holds(value, schema[key]):
            yield f"keep to its {key} of {schema[key]}"
    for key, sized in _SIZES.items():
        holds = operator.ge if key.startswith("min") else operator.le
        if isinstance(value, sized) and key in schema and not holds(len(value), schema[key]):
            yield f"keep to its {key} of {schema[key]}"
    if kind == "string" and not re.search(schema.get("pattern", ""), value):
        yield f"match {schema['pattern']}"
    if kind == "object" and isinstance(required := schema.get("required"), list):
        yield from (f"have the key `{key}`" for key in required if key not in value)
