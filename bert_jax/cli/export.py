"""Write a model as a Hugging Face folder, and for ONNX Runtime."""

import argparse

import bert_jax
from bert_jax import paths
from bert_jax.runtime import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a workdir, WORKDIR@STEP, or any model")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--encoder-only", action="store_true", help="leave out the heads")
    add("--onnx", action="store_true", help="also write onnx/model.onnx")
    add("--int8", action="store_true", help="also write that, and onnx/model_quantized.onnx")
    about = "of the dev score that int8 may lose; default: 1, or the worth of two examples"
    add("--margin", type=float, metavar="POINTS", help=about)


def run(args: argparse.Namespace) -> None:
    if args.onnx or args.int8:
        process.tune()
    kind = bert_jax.export(
        args.source, args.output, args.encoder_only, args.onnx, args.int8, args.margin
    )
    if args.onnx or args.int8:
        print("Its README.md has the lines that run it in ONNX Runtime.")
    if kind.endswith("Model") and (paths.absolute(args.output) / "modules.json").exists():
        print(f"Load it with sentence_transformers.SentenceTransformer({args.output!r})")
    else:
        print(f"Load it with transformers.{kind}.from_pretrained({args.output!r})")
