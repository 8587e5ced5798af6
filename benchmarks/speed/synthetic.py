"""Models with random weights, and made-up text with real text's lengths: for a machine offline."""

import itertools
import json

import jax
import numpy as np

from bert_jax import core
from bert_jax.families import preset
from bert_jax.storage.export import export
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.source import Source

SHAPES = {
    "base": {"vocab_size": 30_522},
    "modernbert": {"family": "modernbert", "vocab_size": 50_368, "layers": 22, "mlp_width": 1152},
}
SMALL = {"layers": 2, "width": 64, "mlp_width": 128}
WORDS = ["".join(each) for each in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=4)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]


def model(folder, name, small):
    if not folder.exists():
        config = preset("base", **SHAPES[name] | (SMALL if small else {}))
        (vocab := folder.with_suffix(".txt")).write_text(
            "\n".join([*SPECIAL, *WORDS][: config.vocab_size])
        )
        keys = "token_ids", "type_ids", "positions", "segment_ids", "mlm_places"
        batch = dict.fromkeys(keys, np.ones((1, 8), np.int32))
        shapes = jax.eval_shape(lambda: core.MaskedLM(config).init(jax.random.key(0), batch))
        rng = np.random.default_rng(0)

        def drawn(path, like):
            return 0.02 * rng.standard_normal(like.shape, "f4") + (path[-1].key == "scale")

        params = jax.tree.map_with_path(drawn, shapes["params"])
        export(Source(name, config, open_tokenizer(vocab, True), lambda: params), folder)
    return folder


def write_data(folder):
    """text.txt, corpus.jsonl with SciFact's lengths, and the files of MRPC with its lengths."""
    rng = np.random.default_rng(0)

    def words(mean, spread):
        count = max(3, int(rng.normal(mean, spread)))
        return " ".join(WORDS[i] for i in rng.zipf(1.2, count) % 30_000) + " ."

    documents = ("\n".join(words(24, 7) for _ in range(400)) for _ in range(40))
    (folder / "text.txt").write_text("\n\n".join(documents))
    abstracts = (json.dumps({"title": words(15, 5), "text": words(320, 130)}) for _ in range(5183))
    (folder / "corpus.jsonl").write_text("\n".join(abstracts))
    for split, count in ("train", 3668), ("dev", 408):
        rows = (f"{i % 2}\t{words(24, 8)}\t{words(24, 8)}\n" for i in range(count))
        (folder / f"{split}.tsv").write_text("Quality\t#1 String\t#2 String\n" + "".join(rows))
