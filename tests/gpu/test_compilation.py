"""An oversized kernel compiles without complaint and fails only on the card, so the limits are checked here."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # A100, RTX 4090, H100
KERNELS = {
    "_attend",
    "_merge",
    "_add_rms_norm",
    "_add_splits",
    "_dequantize",
    "_gate",
    "_quantized_matmul",
    "_grouped_matmul",
    "fused_recurrent_kda_fwd_kernel",
    "_rope_and_cache",
    "sample",
}


def test_every_kernel_compiles_within_each_cards_shared_memory():
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    with ExitStack() as stack:
        compilers = {
            architecture: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, here / "compile_kernels.py", str(architecture)],
                    env=environment,
                    stdout=subprocess.PIPE,
                )
            )
            for architecture in SHARED_KIB
        }
        for architecture, compiler in compilers.items():
            output = compiler.stdout.read()
            assert compiler.wait() == 0
            shared = json.loads(output)
            print(architecture, shared)
            assert shared.keys() == KERNELS
            assert 0 < max(shared.values()) <= SHARED_KIB[architecture] * 1024
