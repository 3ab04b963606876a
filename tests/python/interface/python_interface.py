"""What a Python program relies on: names, parameters, base classes and constants."""

import enum
import importlib
import inspect

MODULES = [
    "kvferry",
    "kvferry.nixl._api",
    "kvferry.nixl._bindings",
    "kvferry.nixl._utils",
    "kvferry.nixl.logging",
]
PROTOCOLS = {
    "__await__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__init__",
    "__iter__",
    "__len__",
    "__setitem__",
}
MARKS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def describe():
    found = {"values": {}, "bases": {}, "signatures": {}}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            take(f"{module.__name__}.{name}", getattr(module, name), found)
    # This one only passes the others' names on.
    for name in dir(importlib.import_module("kvferry.nixl")):
        if not name.startswith("_"):
            found["values"][f"kvferry.nixl.{name}"] = "present"
    return found


def take(name, thing, found):
    found["values"][name] = spell(thing)
    if inspect.isclass(thing) and thing.__module__ != "builtins":
        found["bases"][name] = [base.__name__ for base in thing.__mro__[1:-1]]
        for member in members_of(thing):
            value = inspect.getattr_static(thing, member, None)
            if inspect.isclass(value) or isinstance(value, property):
                found["values"][f"{name}.{member}"] = "present"
            else:
                take(f"{name}.{member}", getattr(thing, member, value), found)
        for field in getattr(thing, "__dataclass_fields__", ()):
            found["values"].setdefault(f"{name}.{field}", "present")
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        found["signatures"][name] = parameters_of(thing)


def members_of(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("kvferry", "nixl"))]
    names = {name for base in ours or [cls] for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def spell(value):
    if isinstance(value, enum.Enum):
        return repr(value.value)
    is_plain = value is None or isinstance(value, int | float | str | bytes | tuple | list | dict)
    return repr(value) if is_plain else "present"


def parameters_of(function):
    """Those that take a position, in order, and those that take none."""
    positional, named = [], []
    for one in inspect.signature(function).parameters.values():
        text = MARKS.get(one.kind, "") + one.name
        text += "" if one.default is one.empty else f"={spell(one.default)}"
        text += "/" if one.kind is one.POSITIONAL_ONLY else ""
        (named if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else positional).append(text)
    return [positional, named]


def takes_every_old_call(old, new):
    def stands_for(now, was):
        return now == was or now.startswith(f"{was}=")

    def is_optional(parameter):
        return "=" in parameter or parameter.startswith("*")

    (old_positional, old_named), (positional, named) = old, new
    kept, others = positional[: len(old_positional)], positional[len(old_positional) :] + named
    return (
        len(kept) == len(old_positional)
        and all(map(stands_for, kept, old_positional))
        and all(any(stands_for(now, was) for now in others) for was in old_named)
        and all(is_optional(now) or now in old_named for now in others)
    )


def breaks(old, new):
    """Yields what a program that was written against `old` could trip over."""
    for name, was in old["values"].items():
        now = new["values"].get(name, "gone")
        if now == "gone" or was not in (now, "present"):
            yield f"{name} was {was}, and is {now}"
    for name, was in old["bases"].items():
        if lost := set(was) - set(new["bases"].get(name, [])):
            yield f"{name} no longer derives from {', '.join(sorted(lost))}"
    for name, was in old["signatures"].items():
        now = new["signatures"].get(name)
        if now is None or not takes_every_old_call(was, now):
            yield f"{name} took {was}, and takes {now}"
