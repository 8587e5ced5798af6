"""The ONNX files of exports in ONNX Runtime, beside one from torch's exporter.

    PEER_PYTHON benchmarks/speed/onnx_files.py TEXTS.csv FOLDER... [--torch]

The interpreter needs torch, transformers and onnxruntime. The README here has the method.
"""

import argparse
import csv
import pathlib
import statistics
import tempfile
import time

import onnxruntime
import peer_onnx
import transformers


def side(file, tokenizer):
    """A session, and its inputs: single texts, and batches of 32 that are sorted by length."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Others are waiting.
    session = onnxruntime.InferenceSession(file, options)
    ordered = sorted(texts, key=lambda text: len(tokenizer.encode(text)))

    def inputs(some):
        found = tokenizer(some, padding=True, return_tensors="np", return_token_type_ids=True)
        return {each.name: found[each.name] for each in session.get_inputs()}

    batches = [inputs(ordered[i : i + 32]) for i in range(0, len(texts), 32)]
    return session, [inputs([text]) for text in texts[::4]], batches


def seconds(session, batches):
    began = time.perf_counter()
    for batch in batches:
        session.run(None, batch)
    return time.perf_counter() - began


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("table", type=pathlib.Path, help="with the column text")
parser.add_argument("folders", nargs="+", type=pathlib.Path)
parser.add_argument("--torch", action="store_true", help="for exports of a BERT encoder")
args, sides = parser.parse_args(), {}
with args.table.open(encoding="utf-8", newline="") as stream:
    texts = [row["text"] for row in csv.DictReader(stream)][::12]
for folder in args.folders:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        files, scratch = sorted(folder.glob("onnx/*.onnx")), pathlib.Path(scratch)
        if args.torch:
            sample = tokenizer(texts[:4], padding=True, return_tensors="pt")
            peer_onnx.export(folder, sample, theirs := scratch / "torch.onnx")
            both = files[0], theirs
            files += [
                theirs,
                *(peer_onnx.fused(folder, x, scratch / f"fused_{x.name}") for x in both),
            ]
        sides |= {f"{folder.name}/{file.name}": side(file, tokenizer) for file in files}
found = {name: [] for name in sides}
for _ in range(6):  # The first turn warms up.
    for name, (session, single, batches) in sides.items():
        latency = 1000 * seconds(session, single) / len(single)
        found[name].append((latency, len(texts) / seconds(session, batches)))
for name, turns in found.items():
    latency, rate = map(statistics.median, zip(*turns[1:], strict=True))
    print(f"| {name} | {latency:.2f} ms | {rate:,.0f} texts/s |")
