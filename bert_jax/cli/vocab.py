"""Learn a WordPiece or byte-level BPE vocabulary from text."""

import argparse
import dataclasses
import logging
import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence

import tqdm

from bert_jax.cli.common import corpus_flags
from bert_jax.corpus import budget
from bert_jax.corpus.documents import as_text, read_pieces
from bert_jax.corpus.inputs import Unit, find_units
from bert_jax.corpus.text_layouts import Reading
from bert_jax.errors import UserError
from bert_jax.io import output
from bert_jax.text.files import FILES
from bert_jax.text.learn import learn_mixture
from bert_jax.text.learn_bytes import learn_byte_bpe
from bert_jax.text.subwords import JSON_FILE
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer
from bert_jax.text.wordpiece import VOCAB_FILE

_LEARNERS: dict[str, Callable[..., Tokenizer]] = {"wordpiece": learn_mixture, "bpe": learn_byte_bpe}
_MOST_HELD_OUT_CHARACTERS = 2_000_000

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpus_flags.add_arguments(parser)
    add = parser.add_argument
    add("--size", type=int, required=True, metavar="N", help="the number of tokens")
    add("--output", required=True, metavar="DIR", help="the folder for its files")
    about = "bpe is byte-level, and never gives [UNK]; default: %(default)s"
    add("--type", choices=_LEARNERS, default="wordpiece", help=about)
    add("--lowercase", action=argparse.BooleanOptionalAction, default=True, help="default: yes")
    about = "default: for wordpiece with --lowercase, unless the words need their marks"
    add("--strip-accents", action=argparse.BooleanOptionalAction, help=about)
    add("--sample", type=float, default=1, metavar="SHARE", help="of the documents; default: all")
    about = "of the sentences, to report tokens per word on; default: 0.01 for bpe, else 0"
    add("--held-out", type=float, metavar="SHARE", help=about)


def run(args: argparse.Namespace) -> None:
    reading = dataclasses.replace(corpus_flags.reading(args), ends_matter=False)
    mixture = corpus_flags.mixture(args)
    if not 0 < args.sample <= 1:
        raise UserError(f"--sample is {args.sample}. It must be above 0, and 1 at most.")
    is_bpe = args.type == "bpe"
    if not 0 <= (share := 0.01 * is_bpe if args.held_out is None else args.held_out) <= 0.5:
        raise UserError(f"--held-out is {share}. It must be a share from 0 to 0.5.")
    units = find_units(args.inputs)
    units = budget.spread(units, args.tokens * budget.CHARACTERS_OF_TOKEN) if args.tokens else units
    mixed = mixture.weights or mixture.exponent != 1
    names = args.inputs if mixed else [", ".join(args.inputs)]
    groups = [[unit for unit in units if unit.source == i or not mixed] for i in range(len(names))]
    last = JSON_FILE if is_bpe else VOCAB_FILE
    with output.folder(args.output, last, lambda name: name in (*FILES, SETTINGS_FILE)) as folder:
        held = [_HeldOut(share) for _ in groups]
        each = zip(names, groups, held, strict=True)
        sources = (_texts(name, group, reading, args.sample, own) for name, group, own in each)
        learn = _LEARNERS[args.type]
        tokenizer = learn(sources, mixture.weight, args.size, args.lowercase, args.strip_accents)
        tokenizer.save(folder)
    for name, own in zip(names, held, strict=True) if share else ():
        print(f"Held out of {name if mixed else 'the text'}: {own.report(tokenizer)}")
    place = shlex.quote(args.output)
    print(f"Wrote {args.size:,} tokens. Use them with bert-jax prepare --vocab {place}")


class _HeldOut:
    """A sentence is chosen by its text, so that its repeats are not learnt from either."""

    def __init__(self, share: float) -> None:
        self._share, self._sentences, self._size = share, set[str](), 0

    def takes(self, sentence: str) -> bool:
        has_room = self._share and self._size < _MOST_HELD_OUT_CHARACTERS
        if has_room and zlib.crc32(b"held" + sentence.encode()) < self._share * 2**32:
            self._sentences.add(sentence)
            self._size += len(sentence)
        return bool(self._share) and sentence in self._sentences

    def report(self, tokenizer: Tokenizer) -> str:
        ids = tokenizer.word_ids(list(self._sentences))
        if not (tokens := sum(map(len, ids))):
            return "no sentence, since there are so few. Raise --held-out."
        words = sum(len(sentence.split()) for sentence in self._sentences)
        characters = sum(len(sentence) + 1 for sentence in self._sentences)
        unknown = sum(own.count(tokenizer.unk_id) for own in ids)
        return (
            f"{words:,} words, {tokens / words:.2f} tokens per word, "
            f"{characters / tokens:.2f} characters per token, {unknown / tokens:.2%} [UNK]."
        )


def _texts(
    name: str, units: Sequence[Unit], reading: Reading, sample: float, held: _HeldOut
) -> Iterator[str]:
    documents, document = read_pieces(units, reading, sample), None
    for document in tqdm.tqdm(documents, unit=" documents", disable=None):
        yield as_text(piece for piece in document if not held.takes(piece.text))
    if document is None and sample < 1:
        _log.warning(
            "--sample drew no document of %s, so it has no share of the vocabulary. Raise "
            "--sample, or try --document line.",
            name,
        )
