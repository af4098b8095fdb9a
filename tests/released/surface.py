"""Prints a release's public surface as JSON. Run it in that release's checkout to add a surface.json."""

import argparse
import dataclasses
import inspect
import json
import pkgutil

import megatron_plugin
from megatron_plugin.config import SETTINGS, variable_for
from megatron_plugin.timing import record
from megatron_plugin.training import flags

DOTTED = [
    *(f"megatron_plugin.{name}" for name in megatron_plugin.__all__),
    *(f"megatron_plugin.errors.{name}" for name in ("ConfigError", "SaveError", "LoadError")),
    "megatron_plugin.strategies.timed.PendingSave",
    "nemo_plugin.FastCheckpointCallback",
]


def parameters(function):
    return [
        str(parameter.replace(annotation=parameter.empty))
        for parameter in inspect.signature(function).parameters.values()
    ]


def surface():
    """Names, each with the list of what it takes or has."""
    found = {}
    for name in DOTTED:
        value = pkgutil.resolve_name(name)
        found[f"{value.__module__}.{value.__name__}"] = []  # pickles and Fiddle store this one
        found[name] = [] if inspect.isclass(value) else parameters(value)
        for method, function in vars(value).items() if inspect.isclass(value) else ():
            is_public = not method.startswith("_") or (method == "__init__" and "Pending" not in name)
            if inspect.isfunction(function) and is_public:
                found[f"{name}.{method}"] = parameters(function)
    flags.add_to(parser := argparse.ArgumentParser())
    kinds = (record.SaveRecord, record.LoadRecord, record.FailureRecord)
    return found | {
        "flags": [action.option_strings[-1] for action in parser._actions],
        "variables": [variable_for(name) for name in SETTINGS],
        "metrics": [key for kind in kinds for key in kind.metric_keys().values()],
        "record": [field.name for field in dataclasses.fields(record.SaveRecord)],
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in surface().items()) + "\n}")
