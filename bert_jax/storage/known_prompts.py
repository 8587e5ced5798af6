"""The prompts of well-known embedding models that need them and store none, from their cards."""

import dataclasses
import logging
import re

from bert_jax.heads.head import Pooling

_INSTRUCTION = (
    "Instruct: Given a web search query, retrieve relevant passages that answer the query"
)
# By a model's name without its owner: the prompt of queries, and that of documents.
_PROMPTS = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": ("query: ", "passage: "),
    r"multilingual-e5-large-instruct": (f"{_INSTRUCTION}\nQuery: ", ""),
    r"bge-(small|base|large)-en(-v1\.5)?|mxbai-embed-large-v1|snowflake-arctic-embed-(xs|s|m|l)": (
        "Represent this sentence for searching relevant passages: ",
        "",
    ),
    r"bge-(small|base|large)-zh(-v1\.5)?": ("为这个句子生成表示以用于检索相关文章：", ""),
    r"nomic-embed-text-v1(\.5)?|modernbert-embed-(base|large)": (
        "search_query: ",
        "search_document: ",
    ),
}

_log = logging.getLogger(__name__)


def added(name: str, pooling: Pooling) -> Pooling:
    """`name` is a Hub id, or a folder that has the model's name or lies in the Hub's cache."""
    short = re.split(r"/|--", re.sub(r"(/snapshots/\w+)?/*$|@.*", "", name))[-1].lower()
    known = next((both for names, both in _PROMPTS.items() if re.fullmatch(names, short)), None)
    if not known or pooling.refusal or any(text for _, text in pooling.prompts):
        return pooling
    _log.info(
        f"{name} stores no prompts. In search, and wherever one is asked for, it gets those of its "
        f"model card: {known[0]!r} for queries, and {known[1]!r} for documents."
    )
    return dataclasses.replace(pooling, prompts=(("query", known[0]), ("document", known[1])))
