import subprocess
import sys

import pytest

from sae import TrainConfig
from sae.training.memory import RUNTIME_BYTES, estimate_training_bytes

SETTINGS = {"width": 262_144, "tokens": 2560, "batch_size": 256, "device": "cpu"}
SCRIPT = f"""
import re, sys, torch
from pathlib import Path
from sae import TrainConfig
from sae.training.batch import TrainingBatch
from sae.training.trainer import Trainer

def read_status_bytes(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

torch.manual_seed(0)
batches = [TrainingBatch(rows, rows) for rows in torch.randn(10, 256, 32)]
for width in (64, {SETTINGS["width"]}):  # the first run loads the kernels
    start_bytes = read_status_bytes("VmRSS")
    trainer = Trainer.from_sample(TrainConfig(**{SETTINGS} | {{"width": width}}).create_plan(32), batches)
    for batch in batches:
        trainer.train_batch(batch)
    trainer.export_dictionary().save(sys.argv[1])
print(read_status_bytes("VmHWM") - start_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_matches_the_peak_of_a_wide_dictionary(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, check=True)
    estimate, job = estimate_training_bytes(TrainConfig(**SETTINGS).create_plan(32), world_size=1)
    assert int(result.stdout) == pytest.approx(estimate - RUNTIME_BYTES, rel=0.25)
    assert job == "a dictionary of width 262,144"
