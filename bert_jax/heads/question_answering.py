"""The head that finds an answer in a context (section 4.2), which it reads in sliding windows."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from bert_jax.data.packing import Example, join
from bert_jax.heads import kind, tagger
from bert_jax.heads.kind import HeadKind, OutputColumns, Result
from bert_jax.model import patterns
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.graph import Graph, Output
from bert_jax.model.layers import dense, gelu, layer_norm
from bert_jax.model.pooling import pool
from bert_jax.text.tokenizer import Tokenizer, letter_end

if TYPE_CHECKING:
    from bert_jax.inference.engine import Engine

NAME = "span"
# The paper's, for SQuAD.
_ANSWER_LENGTH = 384


class QuestionAnswerer(nn.Module):
    """Gives [rows, length, 2] logits: that an answer starts at a token, and that it ends there."""

    config: EncoderConfig
    # The most tokens of a question, if that is known. It bounds the work on global tokens.
    question_length: int = 0

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        c, most = self.config, self.question_length and self.question_length + 1
        batch = patterns.with_global_tokens(c, batch, "question", most)
        if c.span_mlp:
            batch = {**batch, "type_ids": (patterns.past_first_text(batch) > 0).astype(jnp.int32)}
        x = Encoder(c, name="encoder")(batch, fold(seeds, 0))
        if c.span_mlp:
            x = SpanMLP(c, name="span_mlp")(x, fold(seeds, 1))
        if c.pooler == "transform":
            x = pool(c, x)
        # The original's head has no dropout.
        return dense(c, 2, NAME, bias=True)(x).astype(jnp.float32)


class SpanMLP(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(self, x: jax.Array, seeds: Seeds) -> jax.Array:
        c = self.config
        y = dense(c, c.width, "mlp_out")(gelu(c, dense(c, c.mlp_width, "mlp_in")(x)))
        return layer_norm(c, "norm")(x + dropout(y, c.dropout, seeds))


@dataclasses.dataclass(frozen=True, repr=False)
class Answer(Result):
    """`text` is `context[start:end]`, and empty for no answer."""

    text: str
    start: int
    end: int
    # The probability of its start times that of its end.
    score: float


@dataclasses.dataclass(frozen=True)
class Context:
    text: str
    ids: np.ndarray
    # [tokens, 2]: where each token starts and ends in the text.
    offsets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Window:
    example: Example
    # The context's tokens that it shows.
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Span:
    text: str
    # In the context's characters.
    start: int
    end: int
    start_logit: float
    end_logit: float

    @property
    def logit(self) -> float:
        return self.start_logit + self.end_logit


def tokenize_context(tokenizer: Tokenizer, text: str) -> Context:
    tokens, inside = tokenizer.tokenize(text), tokenizer.frame(1).inside
    offsets = np.array(inside(tokens.offsets), np.int32).reshape(-1, 2)
    return Context(text, np.array(inside(tokens.ids), np.int32), offsets)


def make_windows(
    tokenizer: Tokenizer, question: Sequence[int], context: Context, max_length: int, stride: int
) -> list[Window]:
    """`stride` is the step between windows. It never exceeds a window, so no token is skipped."""
    room, windows = max_length - len(question) - tokenizer.specials(2), []
    for start in range(0, len(context.ids), min(stride, room)):
        stop = min(start + room, len(context.ids))
        windows.append(
            Window(join(tokenizer, question, context.ids[start:stop].tolist()), start, stop)
        )
        if stop == len(context.ids):
            break
    return windows


def answer_places(window: Window, context: Context, start: int, end: int) -> tuple[int, int]:
    """The answer's first and last token in the window, or [CLS] twice if it is not all there."""
    first = int(np.searchsorted(context.offsets[:, 1], start, side="right"))
    last = int(np.searchsorted(context.offsets[:, 0], end)) - 1
    if not window.start <= first <= last < window.stop:
        return 0, 0
    shift = window.example.first_length - window.start
    return first + shift, last + shift


def null_span(logits: np.ndarray) -> Span:
    """No answer is [CLS], in the window that is least sure of it."""
    return Span("", 0, 0, *logits[logits[:, 0].sum(-1).argmin(), 0].tolist())


def decide(best: Span, null: Span, null_threshold: float | None) -> Span:
    unanswerable = null_threshold is not None and null.logit - best.logit > null_threshold
    return null if unanswerable else best


def best_spans(
    context: Context, windows: Sequence[Window], logits: np.ndarray, count: int, longest: int
) -> list[Span]:
    """The `count` best answers of distinct text, from the windows' [windows, length, 2] logits.

    Only spans inside the context compete, so there is always an answer.
    """
    # An answer starts only in the window that gives its first token the most context.
    owner, widest = np.zeros(len(context.ids), int), np.full(len(context.ids), -1.0)
    for w, window in enumerate(windows):
        size = window.stop - window.start
        around = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.01 * size
        better = window.start + np.flatnonzero(around > widest[window.start : window.stop])
        owner[better], widest[better] = w, around[better - window.start]

    spans = []
    for w, window in enumerate(windows):
        size = window.stop - window.start
        own = logits[w, window.example.first_length :][:size]
        firsts = np.flatnonzero(owner[window.start : window.stop] == w)
        first, extra = np.nonzero(firsts[:, None] + np.arange(min(longest, size)) < size)
        first, last = firsts[first], firsts[first] + extra
        for i in np.argsort(-(own[first, 0] + own[last, 1]), kind="stable")[: 2 * count]:
            start = int(context.offsets[window.start + first[i], 0])
            end = letter_end(context.text, int(context.offsets[window.start + last[i], 1]))
            scores = float(own[first[i], 0]), float(own[last[i], 1])
            spans.append(Span(context.text[start:end], start, end, *scores))

    distinct: dict[str, Span] = {}
    for span in sorted(spans, key=lambda span: -span.logit):
        distinct.setdefault(span.text, span)
    return list(distinct.values())[:count]


def answer(
    engine: "Engine", pairs: Sequence[tuple[str, str]], null_threshold: float | None = None
) -> list[Answer]:
    """For each question and its context, which is read in windows."""
    head, tokenizer = engine.head(NAME), engine.tokenizer
    threshold = (
        engine.source.thresholds.null_threshold if null_threshold is None else null_threshold
    )
    length, stride = min(head.max_length or _ANSWER_LENGTH, engine.length()), head.stride
    if not head.max_length and engine.length() > 512:  # A model for long inputs, from elsewhere.
        length, stride = engine.length(), engine.length() * stride // _ANSWER_LENGTH
    longest = head.max_question_length
    if length <= longest + tokenizer.specials(2):  # A model too short for the usual lengths.
        longest = length // 2
    questions = engine.examples(kind.as_texts(q for q, _ in pairs), longest + tokenizer.specials(1))
    contexts = [tokenize_context(tokenizer, text) for text in kind.as_texts(c for _, c in pairs)]
    windows = [
        make_windows(
            tokenizer, tokenizer.frame(1).inside(question.ids).tolist(), context, length, stride
        )
        for question, context in zip(questions, contexts, strict=True)
    ]
    model = QuestionAnswerer(engine.head_config, head.max_question_length)
    outputs = iter(
        engine.in_order(model, [w.example for its_windows in windows for w in its_windows])
    )

    answers = []
    for context, its_windows in zip(contexts, windows, strict=True):
        logits = np.full((len(its_windows), length, 2), -np.inf)
        for row, window in zip(logits, its_windows, strict=True):
            first, output = window.example.first_length, next(outputs)
            context_places = slice(first, first + window.stop - window.start)
            row[0], row[context_places] = output[0], output[context_places]
        if not its_windows:
            answers.append(Answer("", 0, 0, 1.0))
            continue
        (best,) = best_spans(context, its_windows, logits, 1, head.max_answer_length)
        best = decide(best, null_span(logits), threshold)
        score = np.exp(best.logit - logsumexp(logits, axis=(0, 1)).sum())
        answers.append(Answer(best.text, best.start, best.end, float(score)))
    return answers


def _graph(g: Graph, params: Params) -> dict[str, Output]:
    both = tagger.graph(g, params, NAME)["logits"].value
    return {
        f"{end}_logits": Output(g("Gather", both, number, axis=2), ("batch", "length"))
        for number, end in enumerate(("start", "end"))
    }


_COLUMNS = OutputColumns(
    {"prediction": str, "score": float, "start": int, "end": int},
    lambda answer: [answer.text, answer.score, answer.start, answer.end],
)
KIND = HeadKind(
    NAME,
    lambda config, head: QuestionAnswerer(config, head.max_question_length),
    title="question-answering head",
    labelled=False,
    predict=lambda request, pairs: answer(request.engine, pairs),
    columns=lambda _: _COLUMNS,
    text_counts=range(2, 3),
    reads_whole=True,
    graph=_graph,
)
