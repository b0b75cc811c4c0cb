"""Describes what users can depend on, as plain data. The same functions recorded the release's JSON files.

They use only what the release had, so that they describe either version.
"""

import dataclasses
import importlib
import inspect
import json
import sys
import typing

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

PACKAGES = ("bentobelt", "adaptive_batching")
PROTOCOLS = ("__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
ROUTES_WITHOUT_A_SPEC = ("/docs.json", "/openapi.json", "/live", "/status", "/metrics", "/v1/models/{name}")


def as_json(value):
    return json.loads(json.dumps(value, default=repr))


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith(PACKAGES)


def exported():
    """Each exported object, by its full name."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            found[f"{package.__name__}.{name}"] = getattr(package, name)
    return found


def returned_classes():
    """What callers are handed. Their fields are public, but the name of the logprobs' class is not."""
    from bentobelt.decoding import logprobs
    from bentobelt.generation.completion import Completion

    (logprob_class,) = typing.get_args(typing.get_type_hints(Completion, localns=vars(logprobs))["logprobs"])
    return {"Completion": Completion, "Completion.logprobs": logprob_class}


def arguments(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        argument = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            argument["default"] = _default(parameter.default)
        described.append(argument)
    return described


def _default(value):
    return value.__name__ if inspect.isroutine(value) else repr(value)


def _own_members(cls):
    """Public members, but for those that come from a library's base class."""
    members = {}
    for owner in filter(is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
    return {name: member for name, member in members.items() if not name.startswith("_") or name in PROTOCOLS}


def _runner():
    """One that is never started. A Runner has an attribute for each method of its Runnable."""
    import bentobelt

    return bentobelt.Runner(bentobelt.LanguageModel)


def signatures():
    found = {}
    things = exported() | {"a method of a bentobelt.Runner": type(_runner().outputs)}
    for name, thing in things.items():
        if not inspect.isclass(thing):
            found[name] = arguments(thing)
            continue
        for member in _own_members(thing):
            function = getattr(thing, member, None)
            if inspect.isroutine(function):
                found[f"{name}.{member}"] = arguments(function)
    found["options of bentobelt.method"] = arguments(typing.get_overloads(exported()["bentobelt.method"])[-1])
    found.pop("a method of a bentobelt.Runner.__init__", None)  # only a Runner makes one
    return found


def attributes():
    classes = {name: thing for name, thing in exported().items() if inspect.isclass(thing)}
    found = {name: sorted(_own_members(cls).keys() - PROTOCOLS) for name, cls in classes.items()}
    found["bentobelt.Runner"] += sorted(name for name in vars(_runner()) if not name.startswith("_"))
    return found


def result_fields():
    return {name: [field.name for field in dataclasses.fields(cls)] for name, cls in returned_classes().items()}


def errors():
    found = {}
    for name, cls in exported().items():
        if inspect.isclass(cls) and issubclass(cls, Exception):
            error = cls("message")
            values = {key: getattr(error, key) for key in ("status", "code", "param") if hasattr(error, key)}
            found[name] = {"bases": [base.__name__ for base in cls.__mro__], **values}
    return found


def _fields(model):
    """Each field's default, and the values that it takes if those are listed."""
    found = {}
    for name, schema in model.model_json_schema()["properties"].items():
        found[name] = {"default": schema.get("default", "required")}
        for branch in schema.get("anyOf", [schema]):
            if "enum" in branch:
                found[name]["choices"] = branch["enum"]
    return found


def settings():
    settings_class = exported()["bentobelt.Settings"]
    (entry,) = settings_class(extra_models=["any"]).extra_models
    return {"settings": _fields(settings_class), "extra_models entry": _fields(type(entry))}


def commands():
    from bentobelt.cli.main import main

    return {name: _command(command) for name, command in main.commands.items()}


def _command(command):
    described = {"arguments": {}, "flags": {}}
    for parameter in command.get_params(click.Context(command)):
        info = parameter.to_info_dict()
        facts = {key: info[key] for key in ("required", "nargs", "envvar", "default")}
        if "choices" in info["type"]:
            facts["choices"] = info["type"]["choices"]
        if isinstance(parameter, click.Argument):
            described["arguments"][len(described["arguments"])] = facts
            continue
        for flag in parameter.opts:
            described["flags"][flag] = facts | {"is_flag": info["is_flag"]}
    return as_json(described)


def metrics(url):
    """Each of our metrics with its type and labels. A labelled metric has samples only once it has been used."""
    httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 2}, timeout=60).raise_for_status()
    httpx.post(f"{url}/v1/embeddings", json={"input": "a"}, timeout=60).raise_for_status()
    found = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text):
        if family.name.startswith("bentobelt_") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            found[family.name] = {"type": family.type, "labels": sorted(labels or _declared_labels(family.name))}
    return found


def _declared_labels(name):
    """For a metric that nothing on the server has used: the labels of its declaration, in this process."""
    import prometheus_client

    exported()
    for module_name, module in list(sys.modules.items()):
        for value in vars(module).values() if module_name.startswith("bentobelt.") else ():
            is_metric = isinstance(value, prometheus_client.Counter | prometheus_client.Histogram)
            if is_metric and value.describe()[0].name == name:
                return value._labelnames
    return ()


def routes(url, model):
    """Each route with the fields of its body: whether each is required, and its default."""
    found = {}
    for spec_route in ("/docs.json", "/openapi.json"):
        spec = httpx.get(url + spec_route, timeout=60).json()
        for path, operations in spec["paths"].items():
            for verb, operation in operations.items():
                found[f"{verb.upper()} {path}"] = _body_fields(spec, operation)
    for path in ROUTES_WITHOUT_A_SPEC:
        if httpx.get(url + path.format(name=model), timeout=60).is_success:
            found[f"GET {path}"] = {}
    return found


def _body_fields(spec, operation):
    schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
    if "$ref" in schema:
        schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    required = schema.get("required", ())
    return {
        name: {"required": name in required, "default": field.get("default")}
        for name, field in schema.get("properties", {}).items()
    }
