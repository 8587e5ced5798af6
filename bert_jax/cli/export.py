"""Write a model as a Hugging Face folder."""

import argparse

import bert_jax
from bert_jax import paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a workdir, WORKDIR@STEP, or any model")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--encoder-only", action="store_true", help="leave out the heads")


def run(args: argparse.Namespace) -> None:
    kind = bert_jax.export(args.source, args.output, args.encoder_only)
    if kind.endswith("Model") and (paths.absolute(args.output) / "modules.json").exists():
        print(f"Load it with sentence_transformers.SentenceTransformer({args.output!r})")
    else:
        print(f"Load it with transformers.{kind}.from_pretrained({args.output!r})")
