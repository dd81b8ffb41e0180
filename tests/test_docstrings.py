"""Every public callable documents its parameters and its result, and shows an example."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import est_cert

PACKAGES = ["est_cert"] + [
    f"est_cert.{path.parent.name}"
    for path in sorted(Path(est_cert.__file__).parent.glob("[a-z]*/__init__.py"))
]
PUBLIC = {
    name: value
    for package in map(import_module, PACKAGES)
    for name in package.__all__
    if callable(value := getattr(package, name))
}


def own_members(kind):
    """Its public methods and properties, less those that come from other libraries."""
    names = {name for base in kind.__mro__ if "est_cert" in base.__module__ for name in vars(base)}
    for name in sorted(names):
        member = getattr(kind, name)
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member


EVERYTHING = PUBLIC | {
    f"{name}.{member_name}": member
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for member_name, member in own_members(kind)
}


def section(value, title):
    doc = inspect.cleandoc(value.__doc__ or "")
    parts = re.split(r"^(\w+)\n-{3,}\n", doc, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2])).get(title, "")


def names_under(value, title):
    entries = re.findall(r"^(\S.*?) : \S", section(value, title), flags=re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


def is_record(value):
    return dataclasses.is_dataclass(value) or (inspect.isclass(value) and issubclass(value, tuple))


@pytest.mark.parametrize("name", EVERYTHING)
def test_parameters_and_result_are_documented(name):
    value = EVERYTHING[name]
    assert value.__doc__
    if isinstance(value, property):
        return
    is_class = inspect.isclass(value)
    signature = inspect.signature(value.__init__ if is_class and not is_record(value) else value)
    if is_class and value.__init__ is object.__init__ and not is_record(value):
        return
    expected = {one for one in signature.parameters if one != "self" and not one.startswith("_")}
    documented = names_under(value, "Parameters")
    if is_record(value):
        documented |= names_under(value, "Attributes")
    assert documented == expected
    if not is_class and signature.return_annotation is not None:
        assert section(value, "Returns")


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if not is_record(value)])
def test_there_is_an_example(name):
    assert ">>> " in section(PUBLIC[name], "Examples")
