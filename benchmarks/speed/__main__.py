"""Speed and memory, side by side with transformers, sentence-transformers and ONNX Runtime.

    python benchmarks/speed --text TEXT... --glue DIR --corpus FILE [--works NAME...]
    python benchmarks/speed --gpu --peer-python PYTHON --output rows.md

The README here has the method. The peers are installed in `.venv-peer` on first use, unless
`--peer-python` names an interpreter that has them, or `--settings none` leaves them out.
"""

import argparse
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import synthetic
import works

from bert_jax.runtime import process

PEERS = ["torch==2.13.0", "transformers>=5.27,<6", "onnxruntime", "onnx", "onnxscript"]
PEERS += ["sentence-transformers>=6.3,<7"]
INPUTS = {"finetune": "glue", "encode": "glue", "latency": "glue", "embed": "corpus"}
INPUTS |= {"embedding": "pairs", "predict": "glue", "gpu": "gpu"}
HEADER = "| Work | Side | Median | Range | Against the peer | Peak GB | Of peak FLOP/s |"


def peer_python():
    venv = pathlib.Path(__file__).parents[2] / ".venv-peer"
    if not (venv / "installed").exists() or (venv / "installed").read_text() != str(PEERS):
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/python", "-m", "pip", "install", "-q", *PEERS], check=True)
        (venv / "installed").write_text(str(PEERS))
    return str(venv / "bin/python")


def hardware():
    about = pathlib.Path("/proc/cpuinfo").read_text()
    sets = [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in about]
    ask = "import jax; print(jax.devices()[0].device_kind, 'with JAX', jax.__version__)"
    device = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    name = "".join(re.findall(r"model name\s*: (.*)", about)[:1])
    return f"{len(os.sched_getaffinity(0))} core(s) of {name} ({', '.join(sets)}); {device}"


def write(line):
    print(line, flush=True)
    if args.output:
        with args.output.open("a") as file:
            print(line, file=file)


parser = argparse.ArgumentParser("benchmarks/speed", description=__doc__.splitlines()[0])
add = parser.add_argument
add("--text", nargs="+", help="2 MB or more, as for prepare")
add("--glue", help="the folder of SST-2, STS-B and MRPC")
add("--corpus", help="SciFact's corpus.jsonl")
add("--pairs", help="JSON Lines with query and positive")
add("--works", nargs="+", choices=works.ALL, metavar="NAME")
add("--settings", nargs="+", default=[], help="only these of the peers' settings")
add("--dtype", choices=("float32", "bfloat16"), help="on both sides; default: bfloat16 with --gpu")
add("--also", nargs="+", default=[], metavar="KEY=VALUE,...", help="more sides, in training")
add("--against", type=lambda path: pathlib.Path(path).resolve(), help="one more side: a checkout")
add("--plain", nargs="+", default=[], metavar="NAME", help="more sides, as plain.py lists them")
add("--turns", type=int, default=5)
add("--peer-python")
add("--output", type=pathlib.Path, help="gets each row; a work that it has is not run again")
add("--gpu", action="store_true", help="the gpu works, on one GPU, with no download and no data")
add("--minutes", type=float, default=10, help="the time that --gpu has")
add("--small", action="store_true", help="--gpu with tiny models, to try it on a CPU")
parser.epilog = f"Works: {', '.join(works.ALL)}."
args, began = parser.parse_args(), time.monotonic()
args.dtype = args.dtype or ("bfloat16" if args.gpu else "float32")
args.deadline = began + 0.85 * 60 * args.minutes if args.gpu and not args.small else None
args.works = args.works or (works.ON_GPU if args.gpu else works.ON_CPU)
for name in args.works:
    if not getattr(args, needed := INPUTS.get(name.partition("-")[0], "text")):
        parser.error(f"{name} needs --{needed}")
    if args.dtype != "float32" and re.search("encode|latency|first|predict", name):
        parser.error(f"{name} runs only in float32")
if args.gpu and not args.small:
    if not args.peer_python:
        parser.error("--gpu installs nothing, so it needs --peer-python")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    for python, code in (
        (sys.executable, "import jax; assert jax.default_backend() == 'gpu'"),
        (args.peer_python, "import torch; assert torch.cuda.is_available()"),
    ):
        if subprocess.run([python, "-c", code]).returncode:
            parser.error(f"{python} finds no GPU. Install a CUDA build, or try --small")
if args.settings != ["none"]:
    args.peer_python = args.peer_python or peer_python()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its byte code.
process.leave_accelerators_alone()  # They are for the sides.
done = args.output.read_text() if args.output and args.output.exists() else ""
if not done:
    write(f"{hardware()}\n\n{HEADER}\n{'|---' * 7}|")
with tempfile.TemporaryDirectory() as scratch:
    args.scratch = pathlib.Path(scratch)
    if args.gpu:
        os.environ["HF_HUB_OFFLINE"] = "1"
        synthetic.write_data(args.scratch)
        args.text, args.glue, args.corpus = (
            [f"{scratch}/text.txt"],
            scratch,
            f"{scratch}/corpus.jsonl",
        )
    for number, name in enumerate(name for name in args.works if f"| {name} |" not in done):
        if args.gpu and number and time.monotonic() > began + 0.3 * 60 * args.minutes:
            sys.exit(f"The time is up. Run it again with the same --output, to go on with {name}.")
        write("\n".join(f"| {name} | {' | '.join(row)} |" for row in works.ALL[name](args)))
