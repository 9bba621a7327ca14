"""Twenty schemas that between them use most of JSON Schema, each under the subject that it describes."""

from typing import Any

Schema = dict[str, Any]

TEXT, FLAG, NULL = {"type": "string"}, {"type": "boolean"}, {"type": "null"}
WORD = TEXT | {"minLength": 1, "maxLength": 24}


def record(optional: tuple[str, ...] = (), /, **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def whole(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def several(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def one_of(*values: Any) -> Schema:
    return {"enum": list(values)}


def formatted(name: str) -> Schema:
    return TEXT | {"format": name}


def number(least: float, most: float) -> Schema:
    return {"type": "number", "minimum": least, "maximum": most}


SCHEMAS: dict[str, Schema] = {
    "a person": record(name=TEXT, age={"type": "integer"}, married=FLAG),
    "a review's mood": record(mood=one_of("good", "bad", "mixed"), confidence=number(0, 1)),
    "a place": record(name=WORD, latitude=number(-90, 90), longitude=number(-180, 180)),
    "a meeting": record(title=WORD, day=formatted("date"), starts=formatted("date-time")),
    "a server": record(id=formatted("uuid"), address=formatted("ipv4"), port=whole(1, 65535)),
    "a product": record(code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}, price={"type": "number"}),
    "some colours": several(WORD, 2, 5),
    "a matrix": several(several(whole(-9, 9), 3, 3), 2, 3),
    "a labelled point": {
        "type": "array",
        "prefixItems": [WORD, whole(0, 99), FLAG],
        "items": False,
        "minItems": 3,
    },
    "a book": record(("subtitle", "year"), title=TEXT, subtitle=TEXT, year=whole(1450, 2030)),
    "a contact": record(nickname={"anyOf": [WORD, NULL]}, floor={"type": ["integer", "null"]}),
    "an order": record(lines=several(record(item=WORD, count=whole(1, 20)), 1, 3), paid=FLAG),
    "a journey": record(start={"$ref": "#/$defs/stop"}, end={"$ref": "#/$defs/stop"})
    | {"$defs": {"stop": record(town=WORD, platform=whole(1, 12))}},
    "a linked list": record(value=whole(0, 9), next={"anyOf": [{"$ref": "#"}, NULL]}),
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=whole(1, 50)),
            record(kind={"const": "box"}, width=whole(1, 50), height=whole(1, 50)),
        ]
    },
    "a worker": {"allOf": [record(name=WORD, grade=whole(0, 20)), {"properties": {"grade": whole(5, 30)}}]},
    "some scores": {"type": "object", "additionalProperties": whole(0, 100), "maxProperties": 3},
    "a parcel": record(grams=whole(0, 5000) | {"multipleOf": 50}, size=one_of(1, "large", None, [2, 3])),
    "a greeting": record(
        **{"größe": one_of("klein", "groß"), "挨拶": one_of("こんにちは", 'say "hi"\n', "🦔")}
    ),
    "a sum, step by step": record(steps=several(record(explanation=TEXT), 1, 2), answer={"type": "integer"}),
}
