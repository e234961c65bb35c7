"""What importing the packages costs."""

import os
import subprocess
import sys

SCRIPT = """
import sys, tileattn_ref
assert not [name for name in sys.modules if name.startswith(("tileattn.", "tileattn_bench"))]
import tileattn
print(*sys.modules)
"""


def test_importing_compiles_nothing_and_loads_nothing_optional(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TILEATTN_EMULATE": "", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True, check=True)
    optional = {"transformers", "matplotlib", "tabulate", "torch._dynamo", "tileattn.interpreter", "tileattn_bench"}
    optional.add("tileattn.emulator")
    assert not optional & set(run.stdout.split())
    assert not list(tmp_path.iterdir())
