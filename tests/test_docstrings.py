"""Every public function documents each of its arguments."""

import importlib
import inspect
import re

import pytest

PACKAGES = [
    "tileattn",
    "tileattn.flash_attn",
    "tileattn.flash_attn.bert_padding",
    "tileattn.flash_attn.flash_attn_interface",
    "tileattn.flash_attn.layers.rotary",
    "tileattn.hf",
    "tileattn.vllm",
    "tileattn.emulator",
    "tileattn_ref",
    "tileattn_bench.plan",
]


def undocumented(public):
    """The arguments that have no entry under `Args:` or `Attributes:`. One entry may list several names."""
    entries = re.findall(r"^    ([*\w, ]+):", inspect.getdoc(public) or "", re.MULTILINE)
    return set(inspect.signature(public).parameters) - set(re.findall(r"\w+", " ".join(entries)))


@pytest.mark.parametrize("name", PACKAGES)
def test_every_argument_is_documented(name):
    if name in ("tileattn.hf", "tileattn.vllm"):
        pytest.importorskip("transformers")
    package = importlib.import_module(name)
    publics = {each: getattr(package, each) for each in package.__all__}
    missing = {
        each: undocumented(public)
        for each, public in publics.items()
        if callable(public) and not (inspect.isclass(public) and issubclass(public, Exception))
    }
    assert missing and not any(missing.values()), missing
