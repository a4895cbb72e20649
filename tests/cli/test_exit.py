import subprocess
import sys

import pytest

HANDLER = "import atexit, sys, types, sae.cli; atexit.register(print, 'handled')\n"
CUDA = "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)\n"


@pytest.mark.parametrize(
    ("code", "status"), [("sae.cli.main(); sys.exit(3)", 3), (CUDA + "sae.cli.run_as_process()", 0)]
)
def test_a_caller_of_main_or_a_command_on_cuda_ends_in_the_usual_way(code, status):
    done = subprocess.run([sys.executable, "-c", HANDLER + code, "--help"], capture_output=True, text=True)
    assert done.returncode == status and done.stdout.endswith("handled\n")
