"""Writes config.md, commands.md and api.md from the code: `python docs/reference/generate.py`."""

import argparse
import ast
import inspect
import itertools
import pathlib
import re
import textwrap
from unittest import mock

import bert_jax
from bert_jax import cli, core, main
from bert_jax.config.key import Resume
from bert_jax.config.keys import COMMON
from bert_jax.config.tasks import TASKS
from bert_jax.heads.kind import Result
from bert_jax.inference.bert import Bert
from bert_jax.text.tokenizer import Tokenizer, Tokens

NOTICE = "<!-- Generated from the code by docs/reference/generate.py. Do not edit. -->"


def table(header, rows):
    rows = [[cell.replace("|", r"\|") for cell in row] for row in [header, *rows]]
    rows.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def codes(words):
    return ", ".join(f"`{word}`" for word in words)


# For each rule: its name in the tables, and what it allows.
RULES = {
    Resume.INCIDENTAL: (
        "resume",
        "A resume or a branch may change these, and the results stay the same, to rounding:",
    ),
    Resume.FREE: (
        "resume",
        "A resume or a branch may also change these, which can affect results:",
    ),
    Resume.BRANCH: ("branch", "Only a branch may change these:"),
    Resume.MOVABLE: (
        "move",
        "These name files, which may move if their contents stay the same. A branch may move only "
        "those under `data`:",
    ),
    Resume.FIXED: ("no", ""),
}


def shown(value):
    if isinstance(value, type):
        return "unset"
    if value in ("", ()):
        return "empty"
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"`{text.lower() if isinstance(value, bool) else text}`"


def valid(key):
    if key.choices:
        return codes(key.choices)
    kind = key.default if isinstance(key.default, type) else type(key.default)
    if kind not in (int, float):
        return {str: "text", bool: "`true`, `false`", tuple: "comma-separated numbers"}[kind]
    low, high = key.range
    bounds = f"{low} or more" if high in (float("inf"), 2**31 - 1) else f"{low} to {high}"
    return f"{'integer' if kind is int else 'number'}, {bounds}"


def key_table(keys):
    rows = [(f"`{k.name}`", shown(k.default), valid(k), RULES[k.resume][0], k.doc) for k in keys]
    return table(("Key", "Default", "Values", "May change", "Meaning"), rows)


def config_page():
    owners = {}
    for task, spec in TASKS.items():
        for key in spec.keys:
            owners.setdefault(key, []).append(task)
    yield "# Config keys"
    yield (
        "`--config.KEY=VALUE` sets a key. The defaults below are those of `default_config(task)`. "
        "A config file changes some of them, and `--show` prints the values that a run would use."
    )
    yield "## What a resume or a branch may change"
    yield (
        "A *resume* continues a run in its own workdir. A *branch* continues it in a new one, with "
        "`resume_from`. Both may change the number of hosts and devices. "
        "[Resume, branch and recover](../how-to/resume.md) shows how."
    )
    for rule, (_, allowed) in RULES.items():
        if allowed:
            yield allowed
            yield f"- {codes(sorted({k.name for k in (*COMMON, *owners) if k.resume is rule}))}"
    yield (
        "Only a branch may change a key under `custom`, which is [a config file's own]"
        "(../extending.md#a-config-file). "
        "A change to any other key is refused by name. In the tables, *May change* repeats these "
        "rules as `resume`, `branch`, `move` or `no`."
    )
    yield "## Keys of every task"
    yield key_table(COMMON)
    yield "Some tasks have other defaults for these:"
    defaults = {}
    for task, spec in TASKS.items():
        if own := ", ".join(f"`{key}` is {shown(value)}" for key, value in spec.defaults.items()):
            defaults.setdefault(own, []).append(task)
    yield table(("Tasks", "Defaults"), [(codes(tasks), own) for own, tasks in defaults.items()])
    sections = {}
    for key, tasks in owners.items():
        sections.setdefault(tuple(tasks), []).append(key)
    for tasks, keys in sections.items():
        yield f"## Keys of {codes(tasks)}"
        yield key_table(keys)


def command(parser):
    positional, required, rows = [], [], []
    for action in parser._actions:
        if action.dest == "help":
            continue
        value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
        if action.option_strings:
            name = ", ".join(action.option_strings) + f" {value}" * (action.nargs != 0)
            required += [name] * action.required
        else:
            positional.append(name := value + "..." * (action.nargs == "+"))
        about = (action.help or "") % {"default": action.default}
        if (
            "default" not in about
            and action.nargs != 0
            and action.default not in (None, "", (), [])
        ):
            about = f"{about}; default: {action.default}".removeprefix("; ")
        rows.append((f"`{name}`", about))
    yield f"## `{parser.prog}`"
    yield parser.description
    yield f"    {' '.join([parser.prog, *positional, *required])} [OPTIONS]"
    yield table(("Argument", "Meaning"), rows)
    for group in parser._mutually_exclusive_groups:
        flags = codes(action.option_strings[0] for action in group._group_actions)
        yield f"Give {'exactly' if group.required else 'at most'} one of {flags}."
    if parser.epilog:
        yield parser.epilog


def commands_page():
    yield "# Commands"
    yield (
        "`python -m bert_jax.main` trains and evaluates. Everything else is a subcommand of "
        "`bert-jax`, which can also be run as `python -m bert_jax`. See also the "
        "[config keys](config.md) and the [exit statuses](environment.md#exit-statuses)."
    )
    yield from command(main.make_parser())
    # The default of --workers depends on the machine. On a large one, it shows its upper limit.
    with mock.patch("os.cpu_count", return_value=10**6):
        parser = cli.make_parser()
    (subparsers,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for subparser in subparsers.choices.values():
        for action in subparser._actions:
            if action.dest == "workers":
                action.default = f"one for each core, up to {action.default}"
        yield from command(subparser)


def function(name, node):
    """Read from the source, since `inspect` prints annotations differently in each Python."""
    node.args.args = [arg for arg in node.args.args if arg.arg != "self"]
    for arg in ast.walk(node.args):
        if isinstance(arg, ast.arg):
            arg.annotation = None
    returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
    yield f"`{name}({ast.unparse(node.args)})`" + f" → `{returns}`" * (returns != "None")
    if doc := ast.get_docstring(node):
        yield doc


def definition(name, value):
    lines = textwrap.dedent(inspect.getsource(value)).splitlines()
    node = ast.parse("\n".join(lines)).body[0]
    yield f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield from function(name, node)
        return
    if doc := ast.get_docstring(node):
        yield doc
    if issubclass(value, Result) and value.__base__ is not Result:
        yield f"It also has the fields of `{value.__base__.__name__}`."
    rows = []
    for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
        if field.target.id.startswith("_"):
            continue
        above = itertools.takewhile(re.compile(" *#").match, reversed(lines[: field.lineno - 1]))
        comment = " ".join(line.strip()[2:] for line in reversed(list(above)))
        default = f"`{ast.unparse(field.value)}`" if field.value else "required"
        default = re.sub(r"dataclasses.field\(default_factory=(\w+).*\)", r"\1()", default)
        rows.append(
            (f"`{field.target.id}`", f"`{ast.unparse(field.annotation)}`", default, comment)
        )
    if rows:
        yield table(("Field", "Type", "Default", "Meaning"), rows)
    for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
        if method.name == "__call__" and ast.get_docstring(method):
            yield from function(method.name, method)


def api_page():
    yield "# Python API"
    yield (
        "[Use a model](../how-to/use-and-export.md) and [Extend bert_jax](../extending.md) have "
        "examples."
    )
    yield "## `bert_jax`"
    for name in sorted(bert_jax.__all__, key=lambda name: name[0].isupper()):
        yield from definition(f"bert_jax.{name}", getattr(bert_jax, name))
    yield "## A loaded model"
    yield f"`bert_jax.load` returns a `Bert`. {inspect.getdoc(Bert)}"
    for name, method in vars(Bert).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            yield from definition(f"Bert.{name}", method)
    yield "## Results of its methods"
    results = Result.__subclasses__()
    results += [kind for result in results for kind in result.__subclasses__()]
    for value in sorted(results, key=lambda value: value.__name__):
        yield from definition(value.__name__, value)
    yield "## A tokenizer"
    yield (
        "`Bert.tokenizer` and `Source.tokenizer` are one. `len` gives the size of its vocabulary, "
        "and `vocab` lists the tokens. The special tokens are `pad_id`, `unk_id`, `cls_id`, "
        "`sep_id` and `mask_id`."
    )
    for name in "piece_ids", "tokenize":
        yield from definition(f"Tokenizer.{name}", getattr(Tokenizer, name))
    yield from definition("Tokens", Tokens)
    yield "## `bert_jax.core`"
    aliases = [name for name in core.__all__ if name in ("Batch", "Params", "Seeds")]
    yield f"{codes(aliases)} are type aliases. See [batches](../concepts.md#batches-and-packing)."
    for name in core.__all__:
        if name not in aliases:
            yield from definition(f"core.{name}", getattr(core, name))


def pages():
    """The text of each generated page, by file name."""
    parts = {"config.md": config_page(), "commands.md": commands_page(), "api.md": api_page()}
    return {name: "\n\n".join([NOTICE, *own]) + "\n" for name, own in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        pathlib.Path(__file__).with_name(name).write_text(text, encoding="utf-8")
