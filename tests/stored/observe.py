"""Looks at bert_jax from outside. The `make_` scripts store what it sees, and tests look again.

Like those tests, it uses only the released surface, and is not edited to suit a change of the code.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import pathlib
from collections.abc import Mapping
from unittest import mock

import flax.linen as nn
import jax
import numpy as np

import bert_jax
import bert_jax.cli
import bert_jax.main
from bert_jax import core

TEXTS = ["the cat sat on a mat.", "a dog ran by the old logs."]
# A classifier truncates this to the length of its training.
LONG = "the dog sat by a log. tom ran on the old mat in rome. a cat sat by ann."
# This fits in one window, so what is found in it depends on the stored model alone.
SHORT = "tom sat in old rome."
# This is longer than any task's default length.
LONGEST = " ".join([LONG] * 20 + TEXTS * 20)
# These differ from one machine to the next.
TIMINGS = ("tokens_per_second", "mfu", "input_wait")
# The name of a raw text's records is a digest of the file's absolute path, size and mtime. On Linux
# a copy of the text can have this path and this time, whichever folder it is in.
HERE, MTIME_NS = "/proc/self/cwd", 1_700_000_000 * 10**9

QUERIES = {
    "tokenize": lambda bert: bert.tokenize("The Cats sat.", "A dög ran!"),
    "encode": lambda bert: bert.encode(["a cat", ("a", "dog")], layers=[0, -1]),
    "embed": lambda bert: bert.embed(TEXTS),
    "fill_mask": lambda bert: bert.fill_mask("the [MASK] sat on a mat.", top_k=2),
    "next_sentence": lambda bert: bert.next_sentence(*TEXTS),
    "classify": lambda bert: bert.classify([*TEXTS, LONG]),
    "rank": lambda bert: bert.rank("a cat", TEXTS),
    "choose": lambda bert: bert.choose("a cat", TEXTS),
    "answer": lambda bert: [bert.answer("who ran?", SHORT, null) for null in (None, 1e6)],
    "tag": lambda bert: bert.tag(SHORT),
    "attention": lambda bert: bert.attention("a cat"),
    "tokenize_lines": lambda bert: bert.tokenize("The cat sat.\n\n\tA  dög ran!\r\n"),
    "classify_longest": lambda bert: bert.classify([*TEXTS, LONGEST]),
    "embed_longest": lambda bert: bert.embed([*TEXTS, LONGEST]),
}


def plain(value):
    """The value as JSON would hold it. An object gives its public fields."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dict__"):
        return plain({key: inner for key, inner in vars(value).items() if key[0] != "_"})
    return value


def dotted(tree):
    found = {}
    for key, value in tree.items():
        if hasattr(value, "items"):
            found |= {f"{key}.{inner}": leaf for inner, leaf in dotted(value).items()}
        else:
            found[key] = value
    return found


def read(file):
    return json.loads(pathlib.Path(file).read_text(encoding="utf-8"))


def read_lines(file):
    return list(map(json.loads, pathlib.Path(file).read_text(encoding="utf-8").splitlines()))


def run(spec, keys, workdir, **arguments):
    config = bert_jax.get_config(spec)
    config.update_from_flattened_dict(keys)
    return bert_jax.run(config, workdir, **arguments)


def model(source, queries):
    """The labels of a source, a sum for each of its weights, and its answers to the queries."""
    bert = bert_jax.load(source)
    # Weighing each number by its index tells a matrix from its transpose.
    sums = {
        path: np.abs(np.ravel(leaf)) @ np.linspace(1, 2, np.size(leaf))
        for path, leaf in dotted(jax.device_get(bert.params)).items()
    }
    answers = {name: QUERIES[name](bert) for name in queries}
    return plain({"labels": bert.labels, "weights": sums, "answers": answers})


def weights(source):
    return dotted(jax.device_get(bert_jax.load(source).params))


def distance(before, after):
    """How far the weights have moved. At a low learning rate, the losses hardly show that."""
    return float(np.sqrt(sum(np.sum((after[path] - before[path]) ** 2) for path in before)))


def directions(before, after):
    """Which way each weight has moved. Muon goes about as far whatever its gradients are."""
    found = {}
    for path in before:
        move = np.ravel(after[path] - before[path])
        # NumPy keeps the numbers of `RandomState` the same in every release.
        found[path] = (np.random.RandomState(0).standard_normal((3, move.size)) @ move).tolist()
    return found


def parameters(function):
    """`default` is there if a parameter is optional, and is "object" if JSON cannot hold it."""
    found = []
    for each in inspect.signature(function).parameters.values():
        about = {"name": each.name, "kind": each.kind.name}
        if each.default is not each.empty:
            simple = isinstance(each.default, None | str | int | float | tuple)
            about["default"] = plain(each.default) if simple else "object"
        if isinstance(function, type) and issubclass(function, nn.Module):
            # Flax puts these two after a module's own fields, however many there are.
            about |= {"kind": "KEYWORD_ONLY"} if each.name in ("parent", "name") else {}
        found.append(about)
    return found


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def objects(source):
    """One of each kind of object whose methods and fields a user's program may use."""
    bert = bert_jax.load(source)
    config = bert.config
    example = core.join(bert.tokenizer, [5, 6], [7])
    split = core.Split([example] * 4, np.zeros(4, np.int32), lambda _: {})
    settings = bert_jax.default_config("classify")
    settings.data.max_length, settings.train.batch_size = 16, 4
    classifier = core.Classifier(config, 2)
    task = core.make_task(settings, classifier, None, {"train": split, "dev": split}, "accuracy")
    return {
        "Bert": bert,
        "Bert.tokenizer": bert.tokenizer,
        "Bert.attention()": bert.attention("a cat"),
        "Bert.probe()": bert.probe(TEXTS * 5, ["cat", "dog"] * 5),
        "Stopped": bert_jax.Stopped("Stopped.", 15),
        "EncoderConfig": config,
        "Example": example,
        "Split": split,
        "Task": task,
        "Evaluation": task.evaluations["dev"],
        "Source": core.Source("name", config, bert.tokenizer),
        "Encoder": core.Encoder(config),
        "MaskedLM": core.MaskedLM(config),
        "PretrainingModel": core.PretrainingModel(config),
        "Classifier": classifier,
        "TokenClassifier": core.TokenClassifier(config, 2, "tagger"),
    }


def layout(source):
    """A batch of two examples in one row, as a user's own head gets it."""
    tokenizer = bert_jax.load(source).tokenizer
    first, second = tokenizer.piece_ids(["a cat", "dogs"])
    examples = [core.join(tokenizer, first, second), core.join(tokenizer, second)]
    return plain(core.lay_out(examples, [[0, 1]], 12, slots=3))


def arguments(verb):
    """The arguments of a verb of `bert-jax`, or of "main", by flag or by position from 0."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        if verb == "main":
            bert_jax.main.main(["--help"])
        else:
            bert_jax.cli.main([*verb.split(), "--help"])
    assert print_help.called, f"There is no verb {verb}."
    found, position = {}, 0
    for action in print_help.call_args.args[0]._actions:
        default = action.default
        if isinstance(default, str) and action.type:
            default = action.type(default)
        about = {
            "required": action.required,
            "nargs": action.nargs,
            "default": plain(default),
            "choices": action.choices and list(action.choices),
        }
        found |= dict.fromkeys(action.option_strings or [str(position)], about)
        position += not action.option_strings
    return found
