"""What is compared: for each work, the data and each side's command."""

import collections
import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import synthetic
import turns
from tensorflow_datasets.proto import tf_example_pb2

import bert_jax
from bert_jax import paths
from bert_jax.config import checked
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest, tfrecords
from bert_jax.storage.locations import open_tokenizer

HERE = pathlib.Path(__file__).parent
TINY = "google/bert_uncased_L-2_H-128_A-2"
BASE = os.environ.get("BERT_BASE", "google-bert/bert-base-uncased")  # Or a folder with it.
MODERNBERT = "answerdotai/ModernBERT-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DEBERTA = "cross-encoder/nli-deberta-v3-xsmall"
# -P keeps the current folder's package from being imported in place of another checkout's.
MAIN = [sys.executable, "-P", "-m", "bert_jax.main"]
# bert_jax has glibc keep freed memory. "+malloc" gives the peer the same.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# "onednn" takes the matrix multiplications from oneDNN, which torch.compile cannot trace.
CPU_SETTINGS = ["eager+onednn", "eager+onednn+malloc", "eager+malloc", "compiled+malloc"]
FINETUNING = [how + end for end in ("", "+grouped") for how in CPU_SETTINGS[1:3]]
GPU_SETTINGS = ["eager", "compiled"]
# CUDA graphs need batches of one shape.
GPU_PRETRAINING = [*GPU_SETTINGS, "compiled+graphs"]
PEERS = {"peer_encode.py": "ONNX Runtime"}
PEERS |= dict.fromkeys(("peer_embed.py", "peer_embedding.py"), "sentence-transformers")


def flags(**keys):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]


def checkouts(args):
    """For each of our sides, the folder of its benchmark and more environment."""
    found = {"bert_jax": (HERE, {})}
    if args.against:
        theirs = args.against / "benchmarks/speed", {"PYTHONPATH": str(args.against)}
        found[f"bert_jax at {args.against.name}"] = theirs
    return found


def our_side(args, *arguments):
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    sides = {
        name: ([sys.executable, folder / "ours.py", *arguments], shared | more)
        for name, (folder, more) in checkouts(args).items()
    }
    for name in args.plain:
        command = [sys.executable, HERE / "plain.py", name, *arguments]
        sides[f"bert_jax, plain {name}"] = command, shared
    return sides


def our_training(args, spec, **keys):
    sides = our_side(args, spec, *flags(train__dtype=args.dtype, **keys))
    command, shared = sides["bert_jax"]
    also = args.also
    if args.gpu and spec == "base_tpu":  # Scanned too, in case unrolled layers compile too slowly.
        shared["ROWS"], also = f"{keys['data__dir']}.npz", [*also, "train.scan=true"]
    for more in also:
        sides[f"bert_jax, {more}"] = [*command, *(f"--config.{k}" for k in more.split(","))], shared
    return sides


def peer_sides(args, script, settings, *arguments):
    name, end = PEERS.get(script, "transformers"), "+bf16" * (args.dtype == "bfloat16")
    return {
        f"{name}, {how}{end}": (
            [args.peer_python, HERE / script, how + end, *arguments],
            MALLOC if "malloc" in how else {},
        )
        for how in settings
        if how in args.settings or not args.settings
    }


def records(args, length, vocab=BASE, nsp=True):
    """Our packed records, and the same examples one to a row. Each also as an array file."""
    folder = args.scratch / f"{pathlib.Path(vocab).name}-{length}"
    if not folder.exists():
        tokenizer = open_tokenizer(vocab)
        for name, packed in (("packed", True), ("plain", False)):
            prepare(args.text, tokenizer, folder / name, Recipe((length,), 1, 0, packed, nsp=nsp))
            split = manifest.read_manifest(paths.absolute(folder / name), tokenizer).train[0]
            np.savez(folder / f"{name}.npz", **first_rows(split))
    return folder


def first_rows(split):
    """Read without TensorFlow, which a borrowed GPU machine may lack."""
    rows = []
    with open(split.shards[0].path, "rb") as file:
        while len(rows) < 8192 and (header := file.read(12)):
            record = file.read(int.from_bytes(header[:8], "little") + 4)[:-4]
            rows.append(tf_example_pb2.Example.FromString(record).features.feature)
    columns = {
        key: np.array([[*row[name].int64_list.value, *row[name].float_list.value] for row in rows])
        for key, (name, _) in tfrecords._FEATURES.items()
    }
    return tfrecords._batch(columns, split.shape)


def in_steady_state(args, sides, steps, warm_up=2):
    steps, warm_up = (10, 10) if args.gpu and not args.small else (steps, warm_up)
    return turns.table(turns.alternate(sides, steps, args.turns, warm_up, args.deadline))


def pretrain(size, length, rows, steps, args, vocab=BASE):
    folder = records(args, length, vocab)
    keys = {"model__size": size, "train__batch_size": rows, "data__dir": folder / "packed"}
    sides = our_training(args, "base_tpu", **keys)
    settings = GPU_PRETRAINING if args.gpu else CPU_SETTINGS
    sides |= peer_sides(args, "peer_pretrain.py", settings, size, rows, folder / "plain.npz")
    return in_steady_state(args, sides, steps)


def pretrain_modern(model, length, rows, args):
    """Without dropout. "mini" is a ModernBERT of that size, with random weights."""
    folder = records(args, length, MODERNBERT if model == "mini" else model, nsp=False)
    keys = {"model__size": model, "model__family": "modernbert"}
    keys = keys if model == "mini" else {"init": model}
    keys |= {"model__dropout": 0, "model__attention_dropout": 0, "data__pairs": "none"}
    keys |= {"train__batch_size": rows, "data__dir": folder / "packed"}
    sides = our_training(args, "base_tpu", **keys)
    settings = [*GPU_PRETRAINING, "flex+compiled"] if args.gpu else CPU_SETTINGS
    sides |= peer_sides(args, "peer_long.py", settings, "train", model, rows, folder / "plain.npz")
    return in_steady_state(args, sides, 1)


def glue_splits(args, task):
    """The config's keys, and its rows in a JSON file for the peer."""
    from bert_jax.tasks import glue

    config, file = bert_jax.get_config(f"glue:{task}"), args.scratch / f"{task}.json"
    config.data.dir = args.glue
    found = glue.read_splits(checked(config))
    file.write_text(json.dumps({name: [row.fields for row in found[name]] for name in found}))
    return file


def finetune(model, args, **keys):
    sides = our_training(args, "glue:mrpc", init=model, data__dir=args.glue, **keys)
    settings = [f"{how}+grouped" for how in (GPU_SETTINGS if args.gpu else CPU_SETTINGS[1:])]
    sides |= peer_sides(args, "peer_finetune.py", settings, model, glue_splits(args, "mrpc"), 0, "")
    # XLA finishes compiling each shape in its first step, and six steps meet all of MRPC's shapes.
    return in_steady_state(args, sides, 2, warm_up=6)


def finetune_tiny(task, epochs, args):
    """From the start of Python to the saved model, with an empty compilation cache."""
    rows, found = glue_splits(args, task), {}
    keys = flags(init=TINY, data__dir=args.glue, train__epochs=epochs)
    keys += flags(optimizer__learning_rate=3e-4, train__dtype=args.dtype)
    for _ in range(min(args.turns, 3)):
        with tempfile.TemporaryDirectory() as out:
            sides = {
                name: (
                    [*MAIN, f"--config=glue:{task}", f"--workdir={out}/{name}", *keys],
                    more | {"JAX_COMPILATION_CACHE_DIR": f"{out}/cache of {name}"},
                )
                for name, (_, more) in checkouts(args).items()
            }
            sides |= peer_sides(args, "peer_finetune.py", FINETUNING, TINY, rows, epochs, out)
            for name, side in sides.items():
                found.setdefault(name, []).append(turn := turns.whole(*side))
                scores = [line for line in turn["output"].splitlines() if line.startswith("dev")]
                print(task, name, *scores[-1:], file=sys.stderr)
    return turns.table(found)


def texts_file(args, texts):
    (file := args.scratch / "texts.json").write_text(json.dumps(texts))
    return file


def sentences(args):
    return [x for row in json.loads(glue_splits(args, "mrpc").read_text())["dev"] for x in row[:2]]


def encoding_sides(args, file, settings):
    if not (graph := args.scratch / "base.onnx").exists() and args.settings != ["none"]:
        turns.whole([args.peer_python, HERE / "peer_encode.py", "export", BASE, graph, file], {})
    sides = our_side(args, "encode", BASE, file)
    return sides | peer_sides(args, "peer_encode.py", settings, BASE, graph, file)


def encode(args):
    sides = encoding_sides(args, texts_file(args, sentences(args)), ["batch8", "batch32"])
    return turns.table(turns.alternate(sides, 1, min(args.turns, 3), 1))


def latency(args):
    """One sentence of 25 tokens through Base, from the text to the result."""
    sides = encoding_sides(args, file := texts_file(args, sentences(args)[:1]), ["batch8"])
    settings = [f"{how}+batch8" for how in CPU_SETTINGS[1:3]]
    sides |= peer_sides(args, "peer_embed.py", settings, BASE, file, 512)
    found = {
        name: [{"seconds": turn["seconds"] * 1000 / 20, "peak": turn["peak"]} for turn in own]
        for name, own in turns.alternate(sides, 20, args.turns, 3).items()
    }
    return turns.table(found, "ms")


def embed(model, count, length, args, is_warm=False):
    """On a CPU, unless `is_warm`, each turn is a new process with no compilation cache."""
    rows = map(json.loads, pathlib.Path(args.corpus).read_bytes().splitlines()[:count])
    file = texts_file(args, [f"{row['title']} {row['text']}" for row in rows])
    sides = our_side(args, "embed", model, file, length, args.dtype)
    hows, sizes = (GPU_SETTINGS, [128]) if args.gpu else (CPU_SETTINGS[1:3], [8, 32])
    settings = [f"{how}+batch{size}" for how in hows for size in sizes]
    sides |= peer_sides(args, "peer_embed.py", settings, model, file, length)
    if args.gpu or is_warm:
        return turns.table(turns.alternate(sides, 1, min(args.turns, 3), 1, args.deadline))
    found, cold = collections.defaultdict(list), {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for name, (command, more) in [*sides.items()] * min(args.turns, 3):
        found[name] += turns.alternate({name: (command, more | cold)}, 1, 1, 0)[name]
    return turns.table(found)


def encode_long(length, args):
    """One text of exactly this many tokens."""
    text = pathlib.Path(args.text[0]).read_text(encoding="utf-8")[: 20 * length]
    end = open_tokenizer(MODERNBERT).tokenize(text).offsets[length - 2][1]
    sides = our_side(args, "encode", MODERNBERT, file := texts_file(args, [text[:end]]))
    # Flex attention skips the blocks that a mask hides. On a CPU it has no gradient.
    settings = [*CPU_SETTINGS, "flex+onednn", "flex+onednn+malloc", "flex+compiled+malloc"]
    sides |= peer_sides(args, "peer_long.py", settings, "encode", MODERNBERT, file)
    return turns.table(turns.alternate(sides, 1, min(args.turns, 3), 1))


def embedding(model, size, args):
    """In-batch negatives. Past a batch of 64, both sides cache gradients."""
    keys = {"train__batch_size": size, "train__accumulation": size // 16 if size > 64 else 1}
    keys |= {
        "init": model,
        "data__train": args.pairs,
        "data__max_length": 256,
        "data__dev_share": 0,
    }
    sides = our_training(args, "embedding", **keys)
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


def first_prediction(args):
    """The CPU seconds of `bert-jax predict` on one text, from a workdir and a warm cache."""
    (text := args.scratch / "text.txt").write_text("A film that is well worth seeing.\n")
    cache = {"JAX_COMPILATION_CACHE_DIR": f"{args.scratch}/cache"}
    sides = {name: more | cache for name, (_, more) in checkouts(args).items()}
    keys, found = flags(init=MINILM, data__dir=args.glue, train__steps=2), {}
    for name, more in sides.items():
        turns.whole([*MAIN, "--config=glue:sst2", f"--workdir={args.scratch / name}", *keys], more)
    for name, more in [*sides.items()] * (1 + args.turns):
        before = sum(os.times()[2:4])
        turn = turns.whole([*MAIN[:-1], "bert_jax", "predict", args.scratch / name, text], more)
        found.setdefault(name, []).append(turn | {"seconds": sum(os.times()[2:4]) - before})
    return turns.table({name: own[1:] for name, own in found.items()}, "s of CPU")


def on_gpu(job, name, args):
    model, rows = synthetic.model(args.scratch / name, name, args.small), 2 if args.small else 16
    if job == "embed":
        return embed(model, 32 if args.small else None, 256, args)
    if job == "finetune":
        return finetune(model, args, **{"model__dropout": 0} if name == "modernbert" else {})
    if name == "modernbert":
        return pretrain_modern(model, 1024, rows, args)
    return pretrain("tiny" if args.small else "base", 128, 8 * rows, 1, args, model)


ALL = {
    "pretrain-base-128": functools.partial(pretrain, "base", 128, 8, 1),
    "pretrain-modernbert-1024": functools.partial(pretrain_modern, MODERNBERT, 1024, 1),
    "finetune-base-mrpc": functools.partial(finetune, BASE),
    "finetune-tiny-sst2": functools.partial(finetune_tiny, "sst2", 1),
    "encode-base": encode,
    "latency-base": latency,
    "embed-minilm": functools.partial(embed, MINILM, 600, 256),
    "first-step-base": first_step,
    "predict-minilm": first_prediction,
}
ON_CPU = list(ALL)
ALL |= {
    "pretrain-base-512": functools.partial(pretrain, "base", 512, 2, 1),
    "pretrain-small-128": functools.partial(pretrain, "small", 128, 8, 2),
    "pretrain-tiny-128": functools.partial(pretrain, "tiny", 128, 32, 8),
    "finetune-tiny-stsb": functools.partial(finetune_tiny, "stsb", 3),
    "finetune-deberta-mrpc": functools.partial(finetune, DEBERTA),
    "embed-deberta": functools.partial(embed, DEBERTA, 100, 512, is_warm=True),
}
# For these, --text is one long book.
ALL |= {f"long-encode-{n}": functools.partial(encode_long, n) for n in (512, 2048, 8192)}
ALL["long-pretrain-4096"] = functools.partial(pretrain_modern, "mini", 4096, 1)
ALL |= {
    f"embedding-{name}-{size}": functools.partial(embedding, model, size)
    for name, model in (("tiny", TINY), ("minilm", MINILM))
    for size in (64, 1024)
}
ALL |= {
    f"gpu-{job}-{name}": functools.partial(on_gpu, job, name)
    for name in synthetic.SHAPES
    for job in ("pretrain", "finetune", "embed")
}
ON_GPU = [name for name in ALL if name.startswith("gpu")]
