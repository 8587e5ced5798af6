"""Wrote `805c30d/`, and is run only with that released commit:

    git worktree add ../released 805c30d
    PYTHONPATH=../released python tests/stored/make_805c30d.py

It also records that release's public names, for `test_released_surface.py`.
"""

import inspect
import json
import re
import runpy
import shutil

# This sets up the environment, and so comes before JAX.
from making import (
    GONE,
    NAMES,
    PETS,
    PLACE,
    PLACES,
    RANDOM,
    RELEASE,
    THINGS,
    VERBS,
    VOCAB,
    command,
    export_workdirs,
    freezing,
    outcome,
    run_sweep,
    sentence,
    table,
    write,
    write_json,
)

# isort: split
import flax.linen as nn
import observe
import tokenizers
from bert_jax.training.checkpoints import keep_only_weights

import bert_jax
from bert_jax import cli, core, paths
from bert_jax.config import _CHOICES, paper_recipe
from bert_jax.text.subwords import Subwords
from bert_jax.text.tokenizer import Tokenizer

# A run that is planned for 12 steps is killed after the checkpoint of step 8, and resumes with a
# plan of 13. Its first steps then had other rates than those of a fresh start with the same seed.
PLANNED, KILLED, RESUMED = 12, 8, 13
SHAPE = {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.mlp_width": 12}
SHAPE |= {"model.max_positions": 32}
SHORT = {"train.steps": RESUMED, "train.batch_size": 8, "optimizer.learning_rate": 0.03}
SHORT |= {"model.dropout": 0.1, "log.every": 1, "checkpoint.every": KILLED, "checkpoint.keep": 9}
TUNING = SHORT | {"init": str(GONE / "base"), "data.max_length": 16, "eval.every": KILLED}
WINDOWS = {"data.stride": 6, "data.max_question_length": 4}


def questions(count):
    paragraphs = []
    for number in range(count):
        who = RANDOM.choice(NAMES)
        context = f"{sentence('a cat')} {who} sat in rome. {sentence('the dog')}"
        answers = [{"text": who, "answer_start": context.index(who)}] * (number % 2)
        asked = {"id": str(number), "question": "who sat?" if answers else "who ran?"}
        paragraphs.append({"context": context, "qas": [asked | {"answers": answers}]})
    return paragraphs


def write_data():
    write(GONE / "vocab" / "vocab.txt", "\n".join(VOCAB) + "\n")
    documents = [[sentence(f"the {PETS[i % 2]}") for _ in range(6)] for i in range(16)]
    write("data/text.txt", "\n\n".join(map("\n".join, documents)) + "\n")
    write("data/lines.txt", "\n".join(observe.TEXTS) + "\n")
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train(["data/text.txt"], 290, special_tokens=special, show_progress=False)
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    (GONE / "bpe").mkdir()
    Subwords(backend.to_str()).save(paths.absolute(GONE / "bpe"))

    # No text comes twice, since rounding would decide the ranks of equal predictions.
    ends = [f"{a} {b} {c}." for c in THINGS for b in PLACES for a in VERBS]
    texts = [f"the {pet} {end}" for end in ends for pet in PETS]
    kinds = [(text, "Kätzchen" if "cat" in text else "Hund") for text in texts]
    table("data/classes.tsv", [("Note", "Kind"), *kinds])
    sizes = [(text, 100.5 + 40 * ("cat" in text) + len(text)) for text in texts]
    table("data/numbers/train.tsv", [("text", "label"), *sizes])
    # Learning makes this dev score worse, so the best checkpoint is one from before the resume.
    table("data/numbers/dev.tsv", [("text", "label"), *((t, 300 - n) for t, n in sizes[:8])])
    for name, count in ("train", 24), ("dev", 8):
        squad = {"data": [{"paragraphs": questions(count)}]}
        write(f"data/squad/{name}-v2.0.json", json.dumps(squad))
    for language in "en", "de":
        squad = {"data": [{"paragraphs": questions(8)[1::2]}]}
        write(f"data/xquad/xquad.{language}.json", json.dumps(squad))
    tags = {"tom": "B-PER", "ann": "B-PER", "old": "B-LOC", "rome": "I-LOC"}
    lines = []
    for i in range(24):
        words = (
            f"{NAMES[i % 2]} {RANDOM.choice(VERBS)} {RANDOM.choice(['in old rome', 'by a log'])}"
        )
        lines += [("-DOCSTART-", "O"), ()] * (i % 6 == 0)
        lines += [*((word, tags.get(word, "O")) for word in words.split()), ()]
    table("data/tags.conll", lines)

    numbered = list(enumerate(texts[:8]))
    for name in "train", "dev":
        rows = [(text, i % 2) for i, text in numbered]
        table(f"data/glue/SST-2/{name}.tsv", [("sentence", "label"), *rows])
    table("data/glue/CoLA/dev.tsv", [("own", i % 2, "", text) for i, text in numbered])
    rows = [(i % 2, i, i, text, "a cat") for i, text in numbered]
    table(
        "data/glue/MRPC/dev.tsv", [("Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"), *rows]
    )
    rows = [(text, "a cat", i / 2) for i, text in numbered]
    table("data/glue/STS-B/dev.tsv", [("sentence1", "sentence2", "score"), *rows])
    classes = ("entailment", "neutral", "contradiction")
    header = ("sentence1", "sentence2", "gold_label")
    rows = [(text, "a cat", classes[i % 3]) for i, text in numbered]
    for name in "train", "dev_matched", "dev_mismatched":
        table(f"data/glue/MNLI/{name}.tsv", [header, *rows])
    rows = [(language, *row) for language in ("de", "en") for row in rows]
    table("data/xnli/xnli.dev.tsv", [("language", *header), *rows])


def write_records():
    common = f"data/text.txt --vocab {GONE}/vocab --dupe-factor 1 --held-out 0.15 --workers 1"
    command(f"prepare {common} --max-length 16,32 --output records/pairs")
    command(f"prepare {common} --max-length 32 --sentence-order --output records/order")
    command(f"prepare {common} --max-length 32 --no-nsp --output records/single")


def write_sources():
    """They train for long enough that no two of their predictions are within rounding."""
    keys = SHAPE | {"data.dir": "records/order", "model.positions": "learned"}
    keys |= {"train.steps": 150, "train.batch_size": 8, "optimizer.learning_rate": 0.02}
    observe.run("tiny_cpu", keys, GONE / "base")
    observe.run("tiny_cpu", keys | {"model.layers": 2}, GONE / "teacher")


def runs():
    """For each workdir: its config, its keys, what to ask of it, and any examples in memory."""
    masks, single = ["fill_mask"], {"data.dir": "records/single"}
    choices = [
        (f"the {PETS[i % 2]}", [sentence(who) for who in (*PETS, *NAMES)], i % 2) for i in range(16)
    ]
    adam = {"data.dir": "records/pairs", "model.layers": 2, "train.phases": (0.5, 0.5)}
    lamb = {"data.dir": "records/order", "optimizer.name": "lamb", "model.embedding_width": 4}
    bpe = {"vocab": str(GONE / "bpe"), "model.family": "roberta", "data.train": "data/text.txt"}
    bpe |= {"data.max_length": 32, "eval.at_start": False}
    student = {"objective.teacher": str(GONE / "teacher")}
    columns = {"data.train": "data/classes.tsv", "data.text": "Note", "data.label": "Kind"}
    squad = WINDOWS | {"data.dir": "data/squad"}
    tags = {"data.train": "data/tags.conll", "data.dev": "data/tags.conll", "data.context": 3}
    tags |= {"optimizer.learning_rate": 0.1}  # At a lower rate it finds no entity this early.
    return {
        "adam": ("tiny_cpu", SHAPE | SHORT | adam, ["fill_mask", "next_sentence"], {}),
        "lamb": ("albert:small", SHAPE | SHORT | lamb | {"model.layers": 2}, masks, {}),
        "bpe": ("adapt", SHAPE | SHORT | bpe, ["tokenize", "fill_mask"], {}),
        "distillation": ("distilbert:small", SHORT | single | student, masks, {}),
        "electra": ("electra:small", SHAPE | SHORT | single, ["embed"], {}),
        "classifier": ("classify", TUNING | columns | {"data.dev_share": 0.3}, ["classify"], {}),
        "regression": ("classify", TUNING | {"data.dir": "data/numbers"}, ["classify"], {}),
        "squad": ("squad:v2.0", TUNING | squad, ["answer"], {}),
        "tagger": ("ner", TUNING | tags, ["tag"], {}),
        "chooser": ("swag", TUNING, ["choose"], {"train": choices, "dev": choices[:8]}),
    }


def write_killed(name, spec, keys, examples):
    folder = PLACE / "workdirs" / name
    sharded = {"mesh.fsdp": 2} if name == "lamb" else {}
    observe.run(spec, keys | sharded | {"train.steps": PLANNED}, folder, **examples)
    shutil.rmtree(folder / "checkpoints" / str(PLANNED))
    for file in [folder / "results.json", *folder.glob("*predictions*"), *folder.glob("null_*")]:
        file.unlink()
    # The log is a step ahead of the checkpoint, as after a kill.
    log = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    write(folder / "metrics.jsonl", "".join(log[: KILLED + 1]))


def continued(name, spec, keys, queries, examples):
    copy = shutil.copytree(PLACE / "workdirs" / name, PLACE / "scratch" / name)
    model = observe.model(copy, queries)
    assert all(model["answers"].values())
    results = observe.run(spec, keys, copy, **examples)
    assert name != "regression" or "dev_last" in results
    call = {"config": spec, "keys": keys, "examples": examples, "step": KILLED}
    return call | {"model": model} | outcome(copy, KILLED, results)


def write_exports():
    asked = {
        "classifier": ["tokenize", "encode", "embed", "classify", "rank", "attention"],
        "regression": ["classify"],
        "squad": ["answer"],
        "tagger": ["tag"],
        "bpe": ["tokenize", "fill_mask"],
    }
    return export_workdirs(asked)


def write_finished():
    """Models that are only evaluated, which takes a test far less time than a resume."""
    keys = SHAPE | SHORT | {"data.dir": "records/single", "checkpoint.keep": 1}
    for name, spec in ("spans", "spanbert:small"), ("two_way", "ablation:two_way:small"):
        observe.run(spec, keys, f"finished/{name}")
        keep_only_weights(paths.absolute(f"finished/{name}/checkpoints"))
    observe.run("glue:mnli", TUNING | {"data.dir": "data/glue"}, "scratch/mnli")
    bert_jax.export("scratch/mnli", "finished/mnli")


def write_sweep():
    """Its data's path is relative, since a sweep refuses finished trials whose keys differ."""
    line = (
        f"sweep --init {GONE}/base --tasks sst2 --rates 0.03,0.001 --batch-sizes 4 --output sweep "
        "--config.data.dir=data/glue --config.data.max_length=16 --config.train.steps=30 "
        "--config.eval.every=30"
    )
    return run_sweep(line)


def evaluations(best):
    """The scores of stored models as the `init` of an evaluation."""
    for name in "classifier", "regression":  # A head without names fits any task of its size.
        file = shutil.copytree(f"exports/{name}", f"unnamed/{name}") + "/config.json"
        config = observe.read(file)
        config["id2label"] = {i: f"LABEL_{i}" for i in config["id2label"]}
        write_json(file, config | {"label2id": None})
    glue = {"data.dir": "data/glue"}
    found = {}
    for spec, keys in {
        "glue:sst2": glue | {"init": best},
        "glue:cola": glue | {"init": "unnamed/classifier"},
        "glue:mrpc": glue | {"init": "unnamed/classifier"},
        "glue:stsb": glue | {"init": "unnamed/regression"},
        "glue:mnli": glue | {"init": "finished/mnli"},
        "xnli": {"init": "finished/mnli", "data.dir": "data/xnli"},
        "spanbert:small": {"init": "finished/spans", "data.dir": "records/single"},
        "ablation:two_way:small": {"init": "finished/two_way", "data.dir": "records/single"},
        "xquad": WINDOWS | {"init": "workdirs/squad", "data.dir": "data/xquad"},
        # These two need what was stored with the head: the tuned threshold, and the text's column.
        "squad:v2.0": WINDOWS | {"init": "workdirs/squad", "data.dir": "data/squad"},
        "classify": {"init": "exports/classifier", "data.dev": "data/classes.tsv"}
        | {"data.label": "Kind"},
    }.items():
        keys |= {"mode": "eval", "train.batch_size": 8}
        found[spec] = {"keys": keys, "results": observe.run(spec, keys, f"scratch/{spec}")}
    return found


def printed():
    found = {}
    for line in "predict exports/classifier", "embed exports/classifier":
        command(f"{line} data/lines.txt --output scratch/{line[0]}.jsonl")
        found[f"{line} data/lines.txt"] = observe.read_lines(f"scratch/{line[0]}.jsonl")
    return found


def config_snapshot():
    """A shipped config is stored as what it changes in the defaults of its task."""
    shutil.copytree(RELEASE / "configs", "configs", ignore=shutil.ignore_patterns("__pycache__"))
    specs = [file.stem for file in sorted(RELEASE.glob("configs/*.py")) if file.stem != "ablation"]
    ablations = [f"ablation:{name}" for name in runpy.run_path("configs/ablation.py")["ABLATIONS"]]
    family = ["albert", "distilbert", "electra", "mbert", "roberta", "spanbert"]
    specs += [f"{name}:{size}" for name in family for size in ("small", "published")]
    specs += [*ablations, *(f"{name}:small" for name in ablations)]
    specs += ["large_tpu:lamb", "large_tpu:paper", "squad:v1.1", "squad:v2.0"]
    glue = ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")
    specs += [f"glue:{task}" for task in glue]
    defaults, unset = {}, {}

    def changes(config):
        values = observe.plain(observe.dotted(config))
        usual = bert_jax.default_config(config.task)
        defaults[config.task] = observe.plain(observe.dotted(usual))
        for key in (key for key, value in defaults[config.task].items() if value is None):
            section, _, leaf = key.rpartition(".")
            unset[key] = (usual[section] if section else usual).get_type(leaf).__name__
        return {k: v for k, v in values.items() if k == "task" or v != defaults[config.task][k]}

    shipped = {spec: changes(bert_jax.get_config(spec)) for spec in specs}
    found = {"shipped": shipped, "paper_recipe": changes(paper_recipe())}
    return found | {"defaults": defaults, "types_of_unset": unset, "choices": _CHOICES}


def python_snapshot():
    names = [f"bert_jax.{name}" for name in bert_jax.__all__]
    names += [f"bert_jax.core.{name}" for name in core.__all__]
    names += ["bert_jax.config.paper_recipe", "bert_jax.recipes.at_size", "bert_jax.cli.main"]
    names += ["bert_jax.main.main", "bert_jax.corpus.embedded.python_documents"]
    # These have no signature of ours.
    bare = {"__version__", "UserError", "core.Batch", "core.Params", "core.Seeds"}
    found = {f"bert_jax.{name}": None for name in sorted(bare)}
    found |= {n: observe.parameters(observe.imported(n)) for n in names if n not in found}

    members, inherited = {}, {*dir(nn.Module), *dir(Exception), "name", "parent", "scope"}
    for kind, one in observe.objects("exports/classifier").items():
        own = [name for name in dir(one) if name[0] != "_" or name in ("__call__", "__len__")]
        if isinstance(one, nn.Module | Exception):
            own = [name for name in own if name not in inherited]
        if isinstance(one, Tokenizer):  # A program can count only on what every tokenizer has.
            own = [name for name in own if name in (*dir(Tokenizer), *Tokenizer.__annotations__)]
        members[kind] = {
            name: observe.parameters(member) if inspect.ismethod(member) else None
            for name, member in ((name, getattr(one, name)) for name in own)
        }
    fields = ("layers", "width", "heads", "mlp_width")
    presets = {s: {f: getattr(core.preset(s), f) for f in fields} for s in _CHOICES["model.size"]}
    batch = observe.layout("exports/classifier")
    return {"names": found, "members": members, "presets": presets, "batch": batch}


def flag_snapshot():
    found = {verb: observe.arguments(verb) for verb in ("main", "", *cli._VERBS)}
    del found["prepare"]["--workers"]["default"]  # It is the number of cores.
    return found


def write_examples():
    manual = (RELEASE / "docs" / "extending.md").read_text()
    encoder, topics = re.findall(r"```python\n(.*?)```", manual, re.S)
    write("examples/encoder.py", encoder)
    write("examples/topics.py", topics)


@freezing("805c30d")
def main():
    write_data()
    write_records()
    write_sources()
    write_finished()
    planned = runs()
    for name, (spec, keys, _, examples) in planned.items():
        write_killed(name, spec, keys, examples)
    write_json("expected/sweep.json", sweep := write_sweep())
    shutil.rmtree(GONE)
    for name, run in planned.items():
        write_json(f"expected/workdirs/{name}.json", continued(name, *run))
    write_json("expected/exports.json", write_exports())
    write_json("expected/evaluations.json", evaluations(sweep["best"]))
    write_json("expected/printed.json", printed())
    write_json("expected/configs.json", config_snapshot())
    write_json("expected/python.json", python_snapshot())
    write_json("expected/flags.json", flag_snapshot())
    write_examples()
    write("ruff.toml", '# No later rule or style may change these copies.\nexclude = ["*.py"]\n')


if __name__ == "__main__":
    main()
