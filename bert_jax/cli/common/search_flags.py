"""What `search` and `mine` share: the flags for the model and the documents, and reading those."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from bert_jax import paths
from bert_jax.cli.common import streaming
from bert_jax.errors import UserError
from bert_jax.io.datasets import beir, documents
from bert_jax.io.datasets.documents import Document, Named

BM25 = "bm25"
DOCUMENTS = (
    "a folder or a quoted glob of text files or tables; a table; a file with a text on each line; "
    "or a BEIR folder"
)

_OF_A_MODEL = ("vectors", "dimensions", "max_length", "query_prompt", "document_prompt", "hybrid")

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=f"an embedding model, or {BM25}")
    add("--text", default="", metavar="COLUMN", help="of the documents, or several with commas")
    add("--id", default="", metavar="COLUMN", help="of the documents")
    add("--sheet", default="", metavar="NAME", help="of the documents' .xlsx file")
    add("--encoding", default="", metavar="CODEC", help="of all text files; default: UTF-8")
    about = "tokens, or 0 for none; default: 128 for documents too long to read whole"
    add("--passage-length", type=int, metavar="N", help=about)
    add("--vectors", metavar="DIR", help="keeps the documents' vectors, and embeds only new ones")
    add("--query-prompt", metavar="TEXT", help="goes before each query; default: the model's own")
    add("--document-prompt", metavar="TEXT", help="goes before each passage; default: the model's")
    add("--language", metavar="CODE", help="of BM25's stemmer, or none; default: en")
    streaming.add_dtype(parser)


def check(args: argparse.Namespace, cross_encoder: str | None) -> None:
    idle = [*_OF_A_MODEL, *["dtype"] * (not cross_encoder)]
    if args.source != BM25:
        idle = [] if getattr(args, "hybrid", None) else ["language"]
    for name in (name for name in idle if getattr(args, name, None) is not None):
        raise UserError(f"--{name.replace('_', '-')} does not apply to {args.source}. Remove it.")


def read_documents(args: argparse.Namespace) -> tuple[list[Document], int | None]:
    """Also the passage length that is wanted. Those of a benchmark are scored whole."""
    if beir.is_folder(path := paths.absolute(args.documents)):
        if args.text or args.id:
            raise UserError(f"{path} is a BEIR folder. With --text or --id, name its corpus file.")
        return beir.Folder(path, args.encoding).documents, args.passage_length or 0
    named = Named(args.text, args.id)
    found = documents.read_place(
        args.documents, "document", named, args.encoding, args.sheet, without=args.vectors
    )
    return found, args.passage_length


@contextlib.contextmanager
def embedder(args: argparse.Namespace) -> Iterator[Any]:
    """Its engine, with the prompts that were asked for. None for BM25."""
    if args.source == BM25:
        yield None
        return
    with streaming.engine_for(args.source, args.dtype) as engine:
        engine.use_prompts(args.query_prompt, args.document_prompt)
        prompts = list(map(engine.source.head.pooling.prompt, ("query", "document")))
        if any(prompts):
            _log.info("The prompt of queries is {!r}, and that of documents {!r}.".format(*prompts))
        yield engine


@contextlib.contextmanager
def cross_encoder(name: str | None, dtype: str | None) -> Iterator[Any]:
    """Another kind of model is refused before the search. None without a name."""
    from bert_jax.inference.search import relevance

    if not name:
        yield None
        return
    with streaming.engine_for(name, dtype) as engine:
        relevance(engine, [])
        yield engine
