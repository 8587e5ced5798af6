"""Trains with only `init` and the data named, and compares that with a grid of rates and epochs.

    python benchmarks/defaults --data DIR --output DIR tiny/sst2:300 minilm/banking77-8 ...

Each case is MODEL/DATA_SET[:ROWS[:TEST_ROWS]], where MODEL is a short name or any source. Finished
runs are kept in the output, and count towards any later grid. Every run is scored on the test
file. The best run is picked by that score, which favours the grid.
"""

import argparse
import json
import logging
import pathlib
import shutil
import time
from typing import Any

from data_sets import DATA_SETS, DataSet, write

import bert_jax
from bert_jax.config import flatten

MODELS = {
    "tiny": "google/bert_uncased_L-2_H-128_A-2",
    "mini": "google/bert_uncased_L-4_H-256_A-4",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "modernbert": "answerdotai/ModernBERT-base",
}
# Factors on the rate and on the epochs that the default run chose.
GRIDS = {
    "full": [(rate, epochs) for epochs in (1 / 2, 1, 2) for rate in (1 / 2.5, 1, 2.5)],
    "cross": [(1 / 2.5, 1), (2.5, 1), (1, 1 / 2), (1, 2)],
    "short": [(1 / 2.5, 1), (2.5, 1 / 2), (1, 1 / 2)],
    "none": [],
}


def trained(
    data_set: DataSet, files: pathlib.Path, init: str, folder: pathlib.Path, keys: dict[str, Any]
) -> dict[str, Any]:
    """The run's settings, test scores and CPU seconds. Its workdir is not kept."""
    if not (file := folder.parent / f"{folder.name}.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        config = bert_jax.get_config(data_set.config)
        config.init = init
        config.data.train, config.data.test = (str(files / f"{x}.jsonl") for x in ("train", "test"))
        config.update_from_flattened_dict(keys)
        began = time.process_time()
        scores = bert_jax.run(config, folder)["test"]
        seconds = time.process_time() - began
        used = flatten(json.loads((folder / "config.json").read_text())["config"])
        file.write_text(json.dumps({"config": used, "test": scores, "seconds": seconds}))
        shutil.rmtree(folder)
    return json.loads(file.read_text())


def compared(case: str, grid: str, data: pathlib.Path, output: pathlib.Path) -> list[str]:
    model, _, spec = case.rpartition("/")
    data_set, files = write(spec, data, output / "data")
    folder = output / model.replace("/", "_") / files.name
    folder.mkdir(parents=True, exist_ok=True)

    def run(name: str, keys: dict[str, Any]) -> dict[str, Any]:
        return trained(data_set, files, MODELS.get(model, model), folder / name, keys)

    def cells(found: dict[str, Any]) -> list[str]:
        config = found["config"]
        settings = f"{config['optimizer.learning_rate']:g} x {config['train.epochs']:g}"
        return [settings, f"{found['test'][data_set.score]:.1f}", f"{found['seconds']:.0f}"]

    default = run("default", {})
    chosen = default["config"]
    for rate_factor, epoch_factor in (pair for pair in GRIDS[grid] if pair != (1, 1)):
        rate = float(f"{chosen['optimizer.learning_rate'] * rate_factor:.2g}")
        epochs = max(1, round(chosen["train.epochs"] * epoch_factor))
        keys = {"optimizer.learning_rate": rate, "train.epochs": epochs}
        keys["optimizer.head_factor"] = chosen["optimizer.head_factor"]
        run(f"lr{rate:g}_epochs{epochs}", keys)
    others = [json.loads(file.read_text()) for file in sorted(folder.glob("lr*.json"))]
    best = max([default, *others], key=lambda found: found["test"][data_set.score])
    rows = len((files / "train.jsonl").read_text().split("\n")) - 1
    name = spec.partition(":")[0] + "*" * data_set.chose_rules
    about = [model, name, data_set.kind, f"{rows:,}", data_set.score]
    return [*about, *cells(default), str(len(others)), *(cells(best) if others else ["", "", ""])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=", ".join(DATA_SETS))
    parser.add_argument("cases", nargs="+", metavar="MODEL/DATA_SET")
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--grid", choices=GRIDS, default="full")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    header = ["Model", "Data", "Kind", "Rows", "Score", "Default", "Test", "Seconds"]
    header += ["Other runs", "Best of all", "Test", "Seconds"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for case in args.cases:
        print(f"| {' | '.join(compared(case, args.grid, args.data, args.output))} |", flush=True)


if __name__ == "__main__":
    main()
