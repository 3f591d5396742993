"""Turn a plan's YAML into a Plan, or into errors that give the line and the likely fix."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from monitor.plan import Plan
from monitor.section import Contradictions, Place, suggest

MAX_VALUES = 1_000_000  # after aliases are expanded
MAX_DEPTH = 20
MAX_PROBLEMS_SHOWN = 20
_NEVER_REPEATED = {"url", "replicas", "secret_env"}  # their values can be secrets
_NO_BREAK_SPACE = "has a no-break space (U+00A0); replace it with a plain one"


class PlanError(Exception):
    pass


def parse_plan(source: bytes | str, filename: str = "plan", added: Mapping[str, str] | None = None) -> Plan:
    """`added` has more experiments, each as YAML, by name. One in the file takes the place of such a one."""
    document = _Document(filename)
    root = document.compose(source)
    if not isinstance(root, yaml.MappingNode):
        raise PlanError(f"{filename}: a plan is a mapping with the keys `metrics` and `experiments`")
    given = document.read(root, ())
    for name, definition in (added or {}).items():
        if isinstance(given.get("experiments"), dict) and name not in given["experiments"]:
            document.names[name] = document.filename = f"the added experiment {name}"
            if (node := document.compose(definition)) is None:
                raise PlanError(f"{document.filename} has an empty definition")
            given["experiments"][name] = document.read(node, ("experiments", name))
    document.filename = filename
    try:
        return Plan.model_validate(given)
    except ValidationError as error:
        problems = [document.describe(*each) for each in _problems(error.errors())]
    if (hidden := len(problems) - MAX_PROBLEMS_SHOWN) > 0:
        problems[MAX_PROBLEMS_SHOWN:] = [f"and {hidden} more"]
    raise PlanError("\n".join(problems))


def _cause(source: bytes | str, error: yaml.MarkedYAMLError) -> str:
    """The parser's own words seldom name what pasting brings along."""
    lines = (source if isinstance(source, str) else source.decode("utf-8-sig", "replace")).split("\n")
    # The parser may stumble only on the line after the mistake.
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    suspects = [line.partition("#")[0] for at in marks for line in lines[max(0, at - 1) : at + 1]]
    if any(line.lstrip().startswith("```") for line in suspects):
        return "remove the Markdown code fence (```) around the plan"
    if any("\xa0" in line for line in suspects):
        return f"this line or the one before {_NO_BREAK_SPACE}"
    if any(line.lstrip(" ").startswith("\t") for line in suspects):
        return "indent with spaces, not tabs"
    return f"{error.problem}{'; quote a value that starts with @, % or `' * ('any token' in str(error.problem))}"


class _Document:
    """Plain values from YAML nodes, remembering where each stood.

    Scalars stay text for pydantic to type, since YAML would turn variants named `off` or `007` into
    False and 7.
    """

    def __init__(self, filename: str) -> None:
        self.filename = filename
        self.marks: dict[Place, Any] = {}
        self.names: dict[str | int, str] = {}  # what to call the sources of experiments that are not in the file
        self.values_read = 0

    def compose(self, source: bytes | str) -> yaml.Node | None:
        try:
            node: yaml.Node | None = yaml.compose(source, Loader=yaml.CSafeLoader)
        except yaml.MarkedYAMLError as error:
            raise PlanError(f"{self.at(error.problem_mark)}: not valid YAML: {_cause(source, error)}") from None
        except yaml.YAMLError:
            raise PlanError(f"{self.filename}: not text that YAML can read; save it as UTF-8") from None
        return node

    def at(self, mark: Any, source: str | None = None) -> str:
        return f"{source or self.filename}:{mark.line + 1}:{mark.column + 1}"

    def describe(self, place: Place, message: str) -> str:
        known = next(place[:size] for size in range(len(place), -1, -1) if place[:size] in self.marks)
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        source = self.names.get(known[1]) if known[1:] and known[0] == "experiments" else None
        return f"{self.at(self.marks[known], source)}: {path}: {message}"

    def read(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        self.marks.setdefault(place, node.start_mark)
        self.values_read += 1
        if depth > MAX_DEPTH or self.values_read > MAX_VALUES:
            limits = f"{MAX_DEPTH} levels and {MAX_VALUES:,} values"
            raise PlanError(f"{self.at(node.start_mark)}: past the limits of {limits}; check the aliases")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, place, depth + 1)
        return None if node.tag.endswith(":null") else self._text(node)

    def _text(self, node: yaml.Node) -> str:
        if "\xa0" in node.value and not getattr(node, "style", None):
            raise PlanError(f"{self.at(node.start_mark)}: {_NO_BREAK_SPACE}, or quote the text")
        return str(node.value)

    def _read_mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise PlanError(f"{self.at(key.start_mark)}: a key must be plain text")
            if key.tag.endswith(":merge"):
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise PlanError(f"{self.at(key.start_mark)}: `<<` takes an alias of a mapping")
                    inherited = self.read(parent, place, depth) | inherited
                continue
            self.marks[*place, self._text(key)] = key.start_mark
            if key.value in own:
                raise PlanError(self.describe((*place, key.value), "appears twice; remove or rename one"))
            own[key.value] = self.read(value, (*place, key.value), depth)
        return inherited | own


def _problems(errors: list[ErrorDetails]) -> Iterator[tuple[Place, str]]:
    for error in errors:
        place, given = error["loc"], error["input"]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, Contradictions):
            yield from (((*place, *below), message) for below, message in cause.problems)
        elif given is None and error["type"] not in ("extra_forbidden", "literal_error", "dict_type", "model_type"):
            hint = ", or write [null] to match a missing property" if place[-2:-1] == ("where",) else ""
            yield place, f"is empty; give it a value{hint}"
        elif cause and isinstance(cause, ValueError):
            yield place, str(cause)
        elif error["type"] == "extra_forbidden":
            yield place, f"unknown key; {suggest(str(place[-1]), _keys_of(_type_at(place[:-1])))}"
        elif error["type"] == "literal_error":
            problem = "is empty" if given is None else f"{given!r} is not allowed"
            yield place, f"{problem}; {suggest(str(given or ''), get_args(_type_at(place)))}"
        elif error["type"] == "missing":
            yield place, "is required; add it"
        elif error["type"] in ("dict_type", "model_type"):
            section = next((part for part in reversed(place) if part in _EXAMPLES), None)
            yield place, "must be a mapping" + (f", as in {section}: {_EXAMPLES[section]}" if section else "")
        elif error["type"] == "list_type":
            yield place, "must be a list; start each item with `- `"
        elif error["type"] == "too_short":
            yield place, "needs at least one entry"
        elif error["type"] == "too_long":
            yield place, f"may have at most {error['ctx']['max_length']} entries"
        else:
            shown = f", not {given!r}" if isinstance(given, str) and _NEVER_REPEATED.isdisjoint(place) else ""
            yield place, error["msg"].removeprefix("Input ").replace("should", "must") + shown


_EXAMPLES: dict[str | int, str] = {
    "guardrails": "{conversion: {tolerance: 5%}, revenue: {}}",
    "ramp": "[{split: {control: 50, treatment: 50}}]",
    "flag": "{service: main, key: new-checkout}",
    "variants": "{control: old, treatment: new}",
    "flag_services": "{main: {kind: flagd}}",
    "where": "{country: NL, status: {min: 500}}",
    "parts": "{revenue: 1, errors: -0.5}",
    "metrics": "{conversion: {kind: conversion, event: purchase}}",
}


def _keys_of(model: type[BaseModel]) -> dict[Any, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _type_at(place: Place) -> Any:
    kind: Any = Plan
    for part in place:
        is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
        kind = _keys_of(kind)[part] if is_model else get_args(kind)[-1]
        while get_origin(kind) and (hasattr(kind, "__metadata__") or type(None) in get_args(kind)):
            kind = get_args(kind)[0]
    return kind
