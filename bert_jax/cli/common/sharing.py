"""The flags by which `sweep` and `scale` share their runs among machines and chips."""

import argparse
import re
import shlex

from etils import epath

from bert_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser, shared: str) -> None:
    """`shared` is what a machine gets whole."""
    add = parser.add_argument
    add("--shard", default="0/1", metavar="I/N", help=f"every Nth {shared}, from the Ith")
    about = "trains N models at a time, each on one chip; default: each on all chips"
    add("--chips", type=int, metavar="N", help=about)
    add("--dry-run", action="store_true", help="print the runs' commands")


def shard(args: argparse.Namespace) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", args.shard)
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard is {args.shard!r}. Give I/N with I from 0 to below N, as in 0/4.")
    return int(found[1]), int(found[2])


def print_command(folder: epath.Path, arguments: list[str]) -> None:
    print("python -m bert_jax.main", shlex.join([f"--workdir={folder}", *arguments]))
