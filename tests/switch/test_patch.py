"""`patch`, the one way in which the plugin changes a framework."""

import ast
import copy
import functools
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest

from megatron_plugin import FastCkptError
from megatron_plugin.patching.patch import caller, patch
from megatron_plugin.patching.rebind import rebound


class Trainer:
    def save(self, path):
        return [path]


def tagging(tag):
    return lambda original, *args: [*original(*args), tag]


def module_with_save(name="framework"):
    module = ModuleType(name)
    exec("suffix = ''\ndef save(path): return [path + suffix]", vars(module))
    return module


@pytest.mark.parametrize("kind", ["module", "class", "instance"])
def test_patching_again_replaces_the_hook_unless_it_stacks(kind):
    subclass = type("Subclass", (Trainer,), {})
    user = module_with_save() if kind == "module" else subclass()
    owner = subclass if kind == "class" else user
    patch(owner, "save", tagging("first"))
    patch(owner, "save", tagging("second"))
    assert user.save("path") == ["path", "second"]
    patch(owner, "save", tagging("third"), stacks=True)
    assert user.save("path") == ["path", "second", "third"]
    assert Trainer().save("path") == ["path"]


@pytest.mark.parametrize(("kind", "count"), [(staticmethod, 1), (classmethod, 2)])
def test_a_static_or_class_method_stays_one(kind, count):
    owner = type("Owner", (), {"save": kind(lambda *args: [len(args)])})
    patch(owner, "save", tagging("first"))
    patch(owner, "save", tagging("second"))
    assert owner.save("path") == owner().save("path") == [count, "second"]


def test_a_copy_of_an_instance_has_no_trace_of_the_patch():
    patch(trainer := Trainer(), "save", tagging("ours"))
    assert b"megatron_plugin" not in pickle.dumps(trainer)
    assert copy.deepcopy(trainer).save("path") == ["path"]


def test_patching_again_keeps_a_decorator_that_came_between():
    patch(module := module_with_save(), "save", tagging("first"))
    ours = module.save
    module.save = functools.wraps(ours)(lambda path: [*ours(path), "theirs"])
    patch(module, "save", tagging("second"))
    assert module.save("path")[-2:] == ["theirs", "second"]


def test_everywhere_reaches_modules_that_imported_the_function_but_not_our_own(monkeypatch):
    module, script, ours = module_with_save(), ModuleType("script"), ModuleType("megatron_plugin.some")
    for holder in (script, ours):
        holder.alias = module.save
        monkeypatch.setitem(sys.modules, holder.__name__, holder)
    patch(module, "save", tagging("ours"), everywhere=True)
    assert (script.alias("path"), ours.alias("path")) == (["path", "ours"], ["path"])


def test_a_patched_function_can_be_rebound():
    patch(module := module_with_save(), "save", tagging("ours"))
    assert rebound(module.save, suffix=".new")("path") == ["path.new", "ours"]


def test_a_hook_can_see_who_called():
    for owner in (module_with_save(), Trainer()):
        patch(owner, "save", lambda original, path: caller())
        assert owner.save("path") is sys._getframe()


def test_a_missing_name_is_an_error_that_names_it():
    with pytest.raises(FastCkptError, match="Trainer has no load"):
        patch(Trainer(), "load", tagging("ours"))


NOT_FRAMEWORKS = {"megatron_plugin", *sys.stdlib_module_names}


def other_ways_of_patching(source):
    """Calls of `setattr` and `wraps`, and assignments into `vars()` or into an imported framework.

    A note of ours on an object is no patch. Its name is a constant, such as `_ADAPTER`.
    """
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        alias.asname or alias.name.partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] not in NOT_FRAMEWORKS
    }
    for node in nodes:
        is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            is_patch = not ast.unparse(node.args[1]).isupper()
        elif isinstance(node, ast.Call):
            is_patch = ast.unparse(node.func) in ("wraps", "functools.wraps")
        elif is_assigned and isinstance(node, ast.Attribute):
            is_patch = ast.unparse(node).partition(".")[0] in imported
        else:
            is_patch = is_assigned and ast.unparse(node).startswith("vars(")
        if is_patch:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "source", ["setattr(trainer, name, ours)", "import torch; torch.save = ours", "vars(module)[name] = ours"]
)
def test_another_way_of_patching_is_noticed(source):
    assert list(other_ways_of_patching(source))


def test_only_patch_py_changes_a_framework():
    root = Path(__file__).parents[2]
    found = [
        f"{path.relative_to(root)}: {code}"
        for package in ("megatron_plugin", "nemo_plugin")
        for path in (root / package).rglob("*.py")
        if path.name != "patch.py" and path.parent.name != "format"  # which builds objects of DCP's
        for code in other_ways_of_patching(path.read_text())
    ]
    # An overlay passes the framework's own assignments on.
    found.remove("megatron_plugin/patching/rebind.py: setattr(self._original, name, value)")
    assert not found, "use `patch` or `substitute`"
