"""The docs' Python compiles, and uses agent_shim as it is."""

import ast
import inspect
import pkgutil

import pytest

from pages import blocks
from rig import ROOT

BLOCKS = blocks("python")
ADAPTERS = ("langchain", "openai_agents", "pydantic_ai")  # Each imports its framework, so only its source is read.


def look_up(name):
    """The object of this name, or None for one that an adapter has."""
    _, module, attribute, *_ = [*name.split("."), "", ""]
    if module not in ADAPTERS:
        return pkgutil.resolve_name(name)
    defined = {getattr(node, "name", "") for node in ast.parse((ROOT / f"agent_shim/{module}.py").read_text()).body}
    assert not attribute or attribute in defined, name
    return None


@pytest.mark.parametrize("place", BLOCKS)
def test_a_block_compiles_and_calls_real_things(place):
    compile(BLOCKS[place], place, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for node in ast.walk(ast.parse(BLOCKS[place])):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("agent_shim"):
                for alias in node.names:
                    look_up(f"{module}.{alias.name}")
            case ast.Attribute() if is_shims(node):
                look_up(ast.unparse(node))
            case ast.Call() if is_shims(node.func) and (function := look_up(ast.unparse(node.func))):
                inspect.signature(function).bind(*node.args, **{keyword.arg: None for keyword in node.keywords})


def is_shims(node):
    names = ast.unparse(node).split(".")
    return names[0] == "agent_shim" and all(map(str.isidentifier, names))
