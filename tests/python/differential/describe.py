"""describe.py PACKAGE REPORT: lists a NIXL package's public names, constants and parameters."""

import enum
import importlib
import inspect
import json
import re
import sys

# What NIXL's modules import for their own use.
INCIDENTAL = {"Enum", "Optional", "TYPE_CHECKING", "Union", "annotations", "attr", "sub_name"}
INCIDENTAL |= {"detect_cuda_major", "module", "submodules"}


def plain(value):
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if hasattr(value, "__index__"):
        return int(value)
    # NIXL's mutable defaults are tuples or None here.
    return list(value) or None if isinstance(value, list | tuple | dict) else repr(value)


def parameters(function):
    """Names and defaults, or None where NIXL has overloads or takes arguments by position only."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return from_pybind(function.__doc__ or "")
    return [
        [p.name] if p.default is p.empty else [p.name, (p.default and plain(p.default)) or None]
        for p in found
        if p.name != "self"
    ]


def from_pybind(doc):
    line = doc.partition("\n")[0].rpartition(") ->")[0]
    if not line or "arg0" in line:
        return None
    found = re.findall(r"(\w+): [^:=]*?( = [^,]*)?(?=, \w+: |$)", line)
    empty = (" = []", " = ''", " = 0", " = False")
    return [
        [name, None if default in empty else default] if default else [name]
        for name, default in found
        if name != "self"
    ]


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def describe(name, value):
    if isinstance(value, type) and hasattr(value, "__members__"):
        yield name, {key: plain(member) for key, member in value.__members__.items()}
    elif isinstance(value, type) and issubclass(value, Exception):
        yield name, [base.__name__ for base in value.__bases__]
    elif isinstance(value, type) and value is not int:
        yield name, parameters(value) if name.rpartition(".")[2].startswith("nixl_") else None
        for member in public(value):
            attribute = getattr(value, member)
            yield f"{name}.{member}", parameters(attribute) if callable(attribute) else None
    elif isinstance(value, str) or (hasattr(value, "__index__") and not isinstance(value, type)):
        yield name, plain(value)
    else:
        yield name, parameters(value) if inspect.isfunction(inspect.unwrap(value)) else None


def main(package, report):
    facts = {}
    for suffix in ("", "._api", "._bindings", "._utils", ".logging"):
        module = importlib.import_module(package + suffix)
        for name in set(public(module)) - INCIDENTAL:
            value = getattr(module, name)
            if not inspect.ismodule(value) or "nixl" in value.__name__:
                facts.update(describe(f"nixl{suffix}.{name}", value))
    nixl = importlib.import_module(package)
    agent = nixl.nixl_agent("described", nixl.nixl_agent_config(backends=[]))
    facts.update({f"agent.{name}": None for name in vars(agent) if name in public(agent)})
    facts["agent.nixl_mems"] = {name: int(value) for name, value in agent.nixl_mems.items()}
    facts["agent.nixl_ops"] = {name: int(value) for name, value in agent.nixl_ops.items()}
    for config in (nixl.nixl_agent_config(), nixl.nixlAgentConfig()):
        kind = type(config).__name__
        facts.update({f"{kind}().{name}": plain(getattr(config, name)) for name in public(config)})
    with open(report, "w") as file:
        json.dump(facts, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
