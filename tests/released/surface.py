"""Prints a release's public surface as JSON. Run it in that release's checkout to add a surface.json.

With `bridge`, in Bridge's environment, it prints a bridge.json.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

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
MANAGER = "nemo_plugin.bridge.FastCheckpointManager"


def parameters(function):
    return [
        str(parameter.replace(annotation=parameter.empty))
        for parameter in inspect.signature(function).parameters.values()
    ]


def signatures(names):
    """Functions, classes and their methods, each with the list of what it takes."""
    found = {}
    for name in names:
        value = pkgutil.resolve_name(name)
        found[f"{value.__module__}.{value.__name__}"] = []  # pickles and Fiddle store this one
        found[name] = [] if inspect.isclass(value) else parameters(value)
        for method, function in vars(value).items() if inspect.isclass(value) else ():
            is_public = not method.startswith("_") or (method == "__init__" and "Pending" not in name)
            if inspect.isfunction(function) and is_public:
                found[f"{name}.{method}"] = parameters(function)
    return found


def documented():
    """The dotted names in the docs, but for Bridge's, which only its environment can import."""
    root = Path(megatron_plugin.__file__).parents[1]
    text = "\n".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    names = set(re.findall(r"\b(?:megatron|nemo)_plugin(?:\.\w+)+", text))
    for module, imported in re.findall(r"from ((?:megatron|nemo)_plugin\S*) import (.+)", text):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    names |= {f"{name}.__main__" for name in re.findall(r"-m (megatron_plugin[.\w]*)", text)}
    return sorted(name for name in names if not name.startswith("nemo_plugin.bridge"))


def definitions():
    flags.add_to(parser := argparse.ArgumentParser())
    kinds = (record.SaveRecord, record.LoadRecord, record.FailureRecord, record.LocalSaveRecord)
    return {
        "flags": [action.option_strings[-1] for action in parser._actions],
        "variables": [variable_for(name) for name in SETTINGS],
        "metrics": [key for kind in kinds for key in kind.metric_keys().values()],
        "record": [field.name for field in dataclasses.fields(record.SaveRecord)],
    }


def assert_still_there(released):
    """Each name resolves, and takes what it took."""
    for name, before in released.items():
        value = pkgutil.resolve_name(name)
        if before:
            # A parameter may gain a default.
            names = [word if word in before else word.partition("=")[0] for word in parameters(value)]
            remaining = iter(names)
            assert all(parameter in remaining for parameter in before), name
            added = [word for word, bare in zip(parameters(value), names, strict=True) if bare not in before]
            assert all("=" in word or "*" in word for word in added), name


def surface():
    return {name: [] for name in documented()} | signatures(DOTTED) | definitions()


def bridge_surface():
    from examples.bridge import on_cpu

    with contextlib.redirect_stdout(sys.stderr):  # Bridge prints as it is imported.
        on_cpu.install()
    return signatures([MANAGER])


if __name__ == "__main__":
    found = bridge_surface() if sys.argv[1:] == ["bridge"] else surface()
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in found.items()) + "\n}")
