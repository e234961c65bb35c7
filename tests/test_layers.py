"""Imports run one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A module imports only from its own entry and from those after it. Packages on one line do not import each other.
LAYERS = [
    {"tileattn_bench"},
    {"tileattn.hf", "tileattn.flash_attn", "tileattn.vllm"},
    {"tileattn"},  # its __init__, which gathers the public names and starts the emulator or the interpreter
    {"tileattn.emulator", "tileattn.interpreter"},
    {"tileattn.api"},
    {"tileattn.ops"},
    {"tileattn.planning"},
    {"tileattn.problem"},
    {"tileattn.operands"},
    {"tileattn.config", "tileattn.formats", "tileattn.files"},
    {"tileattn.mods"},
    {"tileattn.device.hopper"},
    {"tileattn.device.triton"},
    {"tileattn.device.common"},
    {"tileattn.device", "tileattn.runtime", "tileattn_ref", "tileattn_vllm_plugin"},
]
RANKS = {package: rank for rank, packages in enumerate(LAYERS) for package in packages}
MODULES = {
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("kernels", "reference", "bench")
    for path in (ROOT / folder).rglob("*.py")
}


def package_of(module):
    return max((package for package in RANKS if f"{module}.".startswith(f"{package}.")), key=len)


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            yield from (
                name if (name := f"{node.module}.{each.name}") in MODULES else node.module for each in node.names
            )


def test_every_module_has_a_layer():
    assert [module for module in MODULES if package_of(module) == "tileattn"] == ["tileattn"]


@pytest.mark.parametrize("package", sorted(RANKS))
def test_a_package_imports_only_from_below(package):
    imports = [(module, other) for module in MODULES if package_of(module) == package for other in imports_of(module)]
    foreign = [(module, other) for module, other in imports if package_of(other) != package]
    assert not [(module, other) for module, other in foreign if RANKS[package_of(other)] <= RANKS[package]]
    if package != "tileattn_bench":  # the library never answers with the reference
        assert not [(module, other) for module, other in foreign if package_of(other) == "tileattn_ref"]
