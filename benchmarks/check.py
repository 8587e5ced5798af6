"""The time that `bert-jax check` predicts, against that of the run. Run nothing beside it.

python benchmarks/check.py --config=classify --config.init=MODEL --config.data.train=TABLE
"""

import json
import subprocess
import sys
import tempfile
import time

with tempfile.TemporaryDirectory() as scratch:
    arguments = [*sys.argv[1:], f"--workdir={scratch}/run"]
    began = time.perf_counter()
    check = [sys.executable, "-m", "bert_jax", "check", "--json", *arguments]
    report = json.loads(subprocess.run(check, stdout=subprocess.PIPE, check=True).stdout)
    checking = time.perf_counter() - began
    predicted = 3600 * report["findings"][-1]["figures"]["hours"]

    began = training_began = time.perf_counter()
    command = [sys.executable, "-m", "bert_jax.main", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        for line in run.stderr:
            if line.startswith(b"Training "):  # It is logged once all is compiled.
                training_began = time.perf_counter()
    ended = time.perf_counter()
    if run.returncode:
        sys.exit(f"The run ended with {run.returncode}.")

real = ended - training_began
print("| Check | Predicted | Run, once compiled | Difference | Whole command |")
print(
    f"| {checking:.0f} s | {predicted:.0f} s | {real:.0f} s | {predicted / real - 1:+.0%} | "
    f"{ended - began:.0f} s |"
)
