"""What is compared: for each work, the data and each side's command."""

import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import turns

import bert_jax
from bert_jax import paths
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest, tfrecords
from bert_jax.storage.locations import open_tokenizer

HERE = pathlib.Path(__file__).parent
TINY = "google/bert_uncased_L-2_H-128_A-2"
BASE = os.environ.get("BERT_BASE", "google-bert/bert-base-uncased")  # Or a folder with it.
MODERNBERT = "answerdotai/ModernBERT-base"
MAIN = [sys.executable, "-m", "bert_jax.main"]
# bert_jax has glibc keep freed memory. "+malloc" gives the peer the same.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# "onednn" takes the matrix multiplications from oneDNN, which torch.compile cannot trace.
CPU_SETTINGS = ["eager+onednn", "eager+onednn+malloc", "eager+malloc", "compiled+malloc"]
FINETUNING = [how + end for end in ("", "+grouped") for how in CPU_SETTINGS[1:3]]


def flags(**keys):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]


def our_sides(args, *arguments):
    command = [sys.executable, HERE / "ours.py", *arguments]
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    sides = {"bert_jax": (command, shared)}
    if args.against:
        theirs = [sys.executable, args.against / "benchmarks/speed/ours.py", *arguments]
        sides[args.against.name] = theirs, shared | {"PYTHONPATH": str(args.against)}
    for keys in args.also:
        sides[f"bert_jax, {keys}"] = [*command, *(f"--config.{k}" for k in keys.split(","))], shared
    return sides


def peer_sides(args, script, settings, *arguments):
    names = {"peer_encode.py": "ONNX Runtime", "peer_embedding.py": "sentence-transformers"}
    name = names.get(script, "transformers")
    return {
        f"{name}, {how}": (
            [args.peer_python, HERE / script, how, *arguments],
            MALLOC if "malloc" in how else {},
        )
        for how in settings
        if how in args.settings or not args.settings
    }


def records(args, length, vocab=BASE, nsp=True):
    """Our packed records, and the same examples one to a row, as an array file for the peer."""
    folder = args.scratch / str(length)
    if not folder.exists():
        tokenizer = open_tokenizer(vocab)
        for name, packed in (("packed", True), ("plain", False)):
            prepare(args.text, tokenizer, folder / name, Recipe((length,), 1, 0, packed, nsp=nsp))
        split = manifest.read_manifest(paths.absolute(folder / "plain"), tokenizer).train[0]
        rows = next(tfrecords.read_in_order([split.shards[0].path], split.shape, 8192))
        np.savez(folder / "plain.npz", **rows)
    return folder


def pretrain(size, length, rows, steps, args, gpu=False):
    folder, dtype = records(args, length), "bfloat16" if gpu else "float32"
    keys = flags(model__size=size, train__batch_size=rows, train__dtype=dtype)
    sides = our_sides(args, "base_tpu", *keys, *flags(data__dir=folder / "packed"))
    settings = ["eager+gpu", "compiled+gpu"] if gpu else CPU_SETTINGS
    sides |= peer_sides(args, "peer_pretrain.py", settings, size, rows, folder / "plain.npz")
    return turns.table(turns.alternate(sides, steps, args.turns, 2 + 8 * gpu))


def glue_splits(args, task):
    """The config's keys, and its rows in a JSON file for the peer."""
    from bert_jax.tasks import glue

    config, file = bert_jax.get_config(f"glue:{task}"), args.scratch / f"{task}.json"
    config.data.dir = args.glue
    found = glue.read_splits(config)
    file.write_text(json.dumps({name: [row.fields for row in found[name]] for name in found}))
    return file


def finetune_base(args):
    sides = our_sides(args, "glue:mrpc", *flags(init=BASE, data__dir=args.glue))
    rows = glue_splits(args, "mrpc")
    sides |= peer_sides(args, "peer_finetune.py", FINETUNING, BASE, rows, 0, "")
    return turns.table(turns.alternate(sides, 1, args.turns, 2))


def finetune_tiny(task, epochs, args):
    """From the start of Python to the saved model, with an empty compilation cache."""
    rows, found = glue_splits(args, task), {}
    keys = flags(init=TINY, data__dir=args.glue, train__epochs=epochs)
    keys += flags(optimizer__learning_rate=3e-4)
    for _ in range(min(args.turns, 3)):
        with tempfile.TemporaryDirectory() as out:
            ours = [*MAIN, f"--config=glue:{task}", f"--workdir={out}/run", *keys]
            sides = {"bert_jax": (ours, {"JAX_COMPILATION_CACHE_DIR": f"{out}/cache"})}
            if args.against:  # -P keeps the current folder's package from being imported.
                theirs = [ours[0], "-P", *ours[1:], f"--workdir={out}/theirs"]
                own = {"JAX_COMPILATION_CACHE_DIR": f"{out}/their_cache"}
                sides[args.against.name] = theirs, own | {"PYTHONPATH": str(args.against)}
            sides |= peer_sides(args, "peer_finetune.py", FINETUNING, TINY, rows, epochs, out)
            for name, side in sides.items():
                found.setdefault(name, []).append(turn := turns.whole(*side))
                scores = [line for line in turn["output"].splitlines() if line.startswith("dev")]
                print(task, name, *scores[-1:], file=sys.stderr)
    return turns.table(found)


def encode(args):
    dev = json.loads(glue_splits(args, "mrpc").read_text())["dev"]
    (file := args.scratch / "texts.json").write_text(json.dumps([t for r in dev for t in r[:2]]))
    graph = args.scratch / "base.onnx"
    turns.whole([args.peer_python, HERE / "peer_encode.py", "export", BASE, graph, file], {})
    sides = {"bert_jax": ([sys.executable, HERE / "ours.py", "encode", BASE, file], {})}
    sides |= peer_sides(args, "peer_encode.py", ["batch8", "batch32"], BASE, graph, file)
    return turns.table(turns.alternate(sides, 1, min(args.turns, 3), 1))


def encode_long(length, args):
    """One text of exactly this many tokens."""
    text = pathlib.Path(args.text[0]).read_text(encoding="utf-8")[: 20 * length]
    end = open_tokenizer(MODERNBERT).tokenize(text).offsets[length - 2][1]
    (file := args.scratch / "texts.json").write_text(json.dumps([text[:end]]))
    sides = {"bert_jax": ([sys.executable, HERE / "ours.py", "encode", MODERNBERT, file], {})}
    # Flex attention skips the blocks that a mask hides. On a CPU it has no gradient.
    settings = [*CPU_SETTINGS, "flex+onednn", "flex+onednn+malloc", "flex+compiled+malloc"]
    sides |= peer_sides(args, "peer_long.py", settings, "encode", MODERNBERT, file)
    return turns.table(turns.alternate(sides, 1, min(args.turns, 3), 1))


def pretrain_long(args):
    """A ModernBERT of Mini's size, without dropout, on one row of 4,096."""
    folder = records(args, 4096, MODERNBERT, nsp=False)
    keys = flags(model__size="mini", model__family="modernbert", model__dropout=0)
    keys += flags(model__attention_dropout=0, train__batch_size=1, data__pairs="none")
    sides = our_sides(args, "base_tpu", *keys, *flags(data__dir=folder / "packed"))
    sides |= peer_sides(args, "peer_long.py", CPU_SETTINGS, "train", folder / "plain.npz")
    return turns.table(turns.alternate(sides, 1, args.turns, 2))


def embedding(model, size, args):
    """In-batch negatives. Past a batch of 64, both sides cache gradients."""
    keys = flags(init=model, data__train=args.pairs, data__max_length=256, train__batch_size=size)
    sides = our_sides(
        args, "embedding", *keys, *flags(train__accumulation=size // 16 if size > 64 else 1)
    )
    kinds = [""] * (size == 64) + ["+cached16", "+cached32"] * (size > 64)
    settings = [how + kind for how in CPU_SETTINGS[1:3] for kind in kinds]
    sides |= peer_sides(args, "peer_embedding.py", settings, model, args.pairs, size)
    return turns.table(turns.alternate(sides, 1, min(args.turns, 3), 1))


def first_step(args):
    """From the start of Python to the log line of step 1. The first start fills the cache."""
    keys = flags(data__dir=records(args, 128) / "packed", train__batch_size=8)
    keys += flags(log__every=1, checkpoint__every=1)
    environment, found = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{args.scratch}/cache"}, []
    for _ in range(4):
        with tempfile.TemporaryDirectory() as out:
            command = [*MAIN, "--config=base_tpu", f"--workdir={out}", *keys]
            began = time.perf_counter()
            with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
                if not any(line.startswith(b"step 1") for line in process.stderr):
                    sys.exit(f"{command} failed.")
                seconds = time.perf_counter() - began
                found.append({"seconds": seconds, "peak": turns.peak(process.pid)})
                process.kill()
    return turns.table({"bert_jax, warm cache": found[1:], "bert_jax, cold cache": found[:1]})


ALL = {
    "pretrain-base-128": functools.partial(pretrain, "base", 128, 8, 1),
    "pretrain-base-512": functools.partial(pretrain, "base", 512, 2, 1),
    "pretrain-tiny-128": functools.partial(pretrain, "tiny", 128, 32, 8),
    "finetune-tiny-sst2": functools.partial(finetune_tiny, "sst2", 1),
    "finetune-tiny-stsb": functools.partial(finetune_tiny, "stsb", 3),
    "finetune-base-mrpc": finetune_base,
    "encode-base": encode,
    "first-step-base": first_step,
}
ON_CPU = list(ALL)
# For these, --text is one long book.
ALL |= {f"long-encode-{n}": functools.partial(encode_long, n) for n in (512, 2048, 8192)}
ALL["long-pretrain-4096"] = pretrain_long
ALL |= {
    f"embedding-{name}-{size}": functools.partial(embedding, model, size)
    for name, model in (("tiny", TINY), ("minilm", "sentence-transformers/all-MiniLM-L6-v2"))
    for size in (64, 1024)
}
ALL |= {
    f"gpu-pretrain-{size}-{length}": functools.partial(
        pretrain, size, length, 8192 // length, 10, gpu=True
    )
    for size in ("base", "large")
    for length in (128, 512)
}
