"""Speed and memory, side by side with transformers and ONNX Runtime.

    python benchmarks/speed --text TEXT... --glue DIR [--works NAME...]

docs/results.md has the method. The peers are installed in `.venv-peer` on first use, unless
`--peer-python` names an interpreter that has them, or `--settings none` leaves them out.
"""

import argparse
import pathlib
import subprocess
import sys
import tempfile

import works

PEERS = ["torch==2.13.0", "transformers>=5.27,<6", "onnxruntime", "onnx", "onnxscript"]
PEERS += ["sentence-transformers>=6.3,<7"]


def peer_python():
    venv = pathlib.Path(__file__).parents[2] / ".venv-peer"
    if not (venv / "installed").exists() or (venv / "installed").read_text() != str(PEERS):
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/python", "-m", "pip", "install", "-q", *PEERS], check=True)
        (venv / "installed").write_text(str(PEERS))
    return str(venv / "bin/python")


parser = argparse.ArgumentParser("benchmarks/speed", description=__doc__.splitlines()[0])
add = parser.add_argument
add("--text", nargs="+", help="2 MB or more, as for prepare")
add("--glue", help="the folder of SST-2, STS-B and MRPC")
add("--pairs", help="JSON Lines with query and positive")
add("--works", nargs="+", choices=works.ALL, default=works.ON_CPU, metavar="NAME")
add("--settings", nargs="+", default=[], help="only these of the peers' settings")
add("--also", nargs="+", default=[], metavar="KEY=VALUE,...", help="more sides of ours")
add("--against", type=lambda path: pathlib.Path(path).resolve(), help="a checkout, as a peer")
add("--turns", type=int, default=5)
add("--peer-python")
parser.epilog = f"Works: {', '.join(works.ALL)}."
args = parser.parse_args()
for name in args.works:
    inputs = {"finetune": "glue", "encode": "glue", "embedding": "pairs"}
    if not getattr(args, needed := inputs.get(name.partition("-")[0], "text")):
        parser.error(f"{name} needs --{needed}")
if args.settings != ["none"]:
    args.peer_python = args.peer_python or peer_python()
print("| Work | Side | Median | Range | Against the peer | Peak GB | Of peak FLOP/s |")
print("|---|---|---|---|---|---|---|")
with tempfile.TemporaryDirectory() as scratch:
    args.scratch = pathlib.Path(scratch)
    for name in args.works:
        for row in works.ALL[name](args):
            print(f"| {name} | {' | '.join(row)} |", flush=True)
