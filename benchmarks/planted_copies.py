"""Whether copies of a fifth of the pages make the held-out loss look better than it is.

python benchmarks/planted_copies.py TEXT --vocab BPE --output DIR
"""

import argparse
import json
import pathlib
import random

import bert_jax
from bert_jax import cli
from bert_jax.corpus.documents import as_text, read_pieces
from bert_jax.corpus.inputs import find_units
from bert_jax.corpus.text_layouts import Reading

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text")
parser.add_argument("--vocab", required=True)
parser.add_argument("--output", required=True, type=pathlib.Path)
parser.add_argument("--pages", type=int, default=600)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()

rng = random.Random(0)
texts = map(as_text, read_pieces(find_units([args.text]), Reading()))
pages = [text[:3000] for text in texts if len(text) > 3000][: args.pages]
# As on a mirror, a copy has a line of its own above it, and may have lost its end.
copies = [
    f"Mirror {rng.getrandbits(32)}\n{page[: rng.randint(2800, 3000)]}"
    for page in rng.sample(pages, len(pages) // 5)
]
cases = {"control": (pages, []), "planted": (pages + copies, [])}
cases["planted-no-dedup"] = pages + copies, ["--no-dedup"]

args.output.mkdir(parents=True, exist_ok=True)
losses = {name: [] for name in cases}
for seed in range(args.seeds):
    for name, (own, flags) in cases.items():
        text, records = args.output / f"{name}.jsonl", args.output / f"records-{name}-{seed}"
        text.write_text("".join(json.dumps({"text": page}) + "\n" for page in own))
        flags = [*flags, "--no-nsp", "--max-length=128", "--held-out=0.2", f"--seed={seed}"]
        cli.main(["prepare", str(text), f"--vocab={args.vocab}", f"--output={records}", *flags])
        config = bert_jax.get_config("modern:small")
        config.data.dir, config.train.steps, config.seed = str(records), args.steps, seed
        dev = bert_jax.run(config, args.output / f"{name}-{seed}")["dev"]
        losses[name].append(round(dev["mask_loss"], 3))
for name, each in losses.items():
    print(f"{name}: {sum(each) / len(each):.3f}, the mean of {each}")
