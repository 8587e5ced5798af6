"""The head that predicts hidden tokens (section 3.1), in pre-training and in `fill_mask`.

Shapes: B rows, E example slots in a row, P prediction slots in a row, N = B x P, D width,
V vocabulary.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from bert_jax.data.packing import join, power_of_two
from bert_jax.errors import UserError
from bert_jax.heads import kind
from bert_jax.heads.kind import HeadKind, OutputColumns, Request, Result
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.encoder_graph import EncoderGraph
from bert_jax.model.graph import Graph, Output, graph_of
from bert_jax.model.layers import INIT, dense
from bert_jax.model.pooling import pool, transformed
from bert_jax.model.tuning import precision

if TYPE_CHECKING:
    from bert_jax.inference.engine import Engine

NAME = "mlm"
_MASKS_IN_BATCH = 64


class MaskedLMHead(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(self, x_BxPxD: jax.Array, table_VxD: jax.Array) -> jax.Array:
        c, width = self.config, table_VxD.shape[1]
        own = c.modules.mlm
        x_BxPxD = own(c, name="own")(x_BxPxD) if own else transformed(c, x_BxPxD, width)
        if c.own_decoder:
            table_VxD = self.param("decoder", INIT, table_VxD.shape)
        # With the vocabulary first, the backward pass transposes nothing of the logits' size.
        logits_VxN = jnp.einsum(
            "vd,nd->vn",
            table_VxD.astype(c.dtype),
            x_BxPxD.reshape(-1, width),
            precision=precision(c),
            preferred_element_type="float32",
        )
        if own:
            return logits_VxN
        return logits_VxN + self.param("bias", nn.initializers.zeros, (c.vocab_size,))[:, None]


class MaskedLM(nn.Module):
    """Gives [V, N] logits at `batch["mlm_places"]`."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        encoder = Encoder(self.config, name="encoder")
        masked_BxPxD = encoder(batch, seeds, batch["mlm_places"])
        return MaskedLMHead(self.config, name=NAME)(masked_BxPxD, encoder.token_table())


class EveryToken(MaskedLM):
    """Gives [rows, length, V] logits, as transformers does."""

    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        shape = batch["token_ids"].shape
        places = jnp.broadcast_to(jnp.arange(shape[1]), shape)
        return super().__call__({**batch, "mlm_places": places}, seeds).T.reshape(*shape, -1)


def _graph(g: Graph, params: Params) -> dict[str, Output]:
    head, own = params.get(NAME, {}), g.config.modules.mlm
    x = EncoderGraph(g, params["encoder"]).states()
    x = graph_of(own, "MLM head")(g, head.get("own"), x) if own else g.transformed(head, x)
    table = head.get("decoder", params["encoder"]["tokens"]["embedding"])
    last = {"kernel": table.T} | ({} if own else {"bias": head["bias"]})
    return {"logits": Output(g.dense(last, x, is_heavy=True), ("batch", "length", len(table)))}


class PretrainingModel(nn.Module):
    """Gives [V, N] MLM logits at `batch["mlm_places"]`, and [B, E, 2] NSP logits."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> tuple[jax.Array, jax.Array]:
        c = self.config
        encoder = Encoder(c, name="encoder")
        places = jnp.concatenate([batch["mlm_places"], batch["cls_places"]], axis=1)
        masked_BxPxD, cls_BxExD = jnp.split(
            encoder(batch, seeds, places), [batch["mlm_places"].shape[1]], axis=1
        )
        mlm_VxN = MaskedLMHead(c, name=NAME)(masked_BxPxD, encoder.token_table())
        nsp_BxEx2 = dense(c, 2, "nsp", bias=True)(pool(c, cls_BxExD))
        return mlm_VxN, nsp_BxEx2.astype(jnp.float32)


@dataclasses.dataclass(frozen=True, repr=False)
class Candidate(Result):
    token: str
    # Its probability.
    score: float


def _mask_pattern(engine: "Engine") -> str:
    """[MASK], or the model's own spelling. It stands for a word with the space before it."""
    return rf" ?(?:\[MASK\]|{re.escape(engine.tokenizer.vocab[engine.tokenizer.mask_id])})"


def fill_masks(engine: "Engine", texts: Iterable[str], top_k: int) -> list[list[list[Candidate]]]:
    engine.head(NAME)
    if top_k < 1:
        raise UserError(f"top_k is {top_k}. It must be 1 or more.")
    tokenizer, room = engine.tokenizer, engine.config.max_positions - engine.tokenizer.specials(1)
    # Each mask is a window's number and a place in it. A long text has a window around each mask.
    windows, masks = [], []
    for text in kind.as_texts(texts):
        first, *rest = tokenizer.piece_ids(re.split(_mask_pattern(engine), text))
        if not rest:
            raise UserError("The text has no [MASK]. Put one, in capitals, for each gap.")
        ids = first + [i for part in rest for i in (tokenizer.mask_id, *part)]
        of_text, begun = [], None
        for place in np.flatnonzero(np.array(ids) == tokenizer.mask_id).tolist():
            if (start := max(0, min(place - room // 2, len(ids) - room))) != begun:
                windows.append(join(tokenizer, ids[start : start + room]))
            of_text.append((len(windows) - 1, place - start + len(tokenizer.frame(1).before)))
            begun = start
        masks.append(of_text)

    wanted: list[list[int]] = [[] for _ in windows]
    for window, place in itertools.chain.from_iterable(masks):
        wanted[window].append(place)
    states = {
        (window, place): state
        for window, at_masks in engine.by_token(Encoder(engine.config), windows, wanted)
        for place, state in zip(wanted[window], at_masks, strict=True)
    }
    candidates = dict(zip(states, _likeliest(engine, list(states.values()), top_k), strict=True))
    return [[candidates[mask] for mask in of_text] for of_text in masks]


def _likeliest(engine: "Engine", states: list[np.ndarray], top_k: int) -> Iterable[list[Candidate]]:
    tokenizer, table = engine.tokenizer, engine.params["encoder"]["tokens"]["embedding"]
    for start in range(0, len(states), _MASKS_IN_BATCH):
        some = np.stack(states[start : start + _MASKS_IN_BATCH])
        padded = np.resize(some, (1, power_of_two(len(some)), some.shape[1]))
        logits = engine.apply(MaskedLMHead(engine.config), NAME, padded, table)
        # Rows of a padded embedding table are no tokens.
        for row in softmax(np.asarray(logits)[: len(tokenizer), : len(some)].T, axis=1):
            best = np.argpartition(-row, min(top_k, len(row)) - 1)[:top_k]
            ranked = best[np.argsort(-row[best])].tolist()
            yield [Candidate(tokenizer.spelling(i), float(row[i])) for i in ranked]


def _predict(request: Request, texts: list[str]) -> list[list[list[Candidate]]]:
    return fill_masks(request.engine, texts, request.top_k or (1 if request.text_columns else 5))


def _fault(request: Request, texts: Sequence[str]) -> str:
    has_mask = re.search(_mask_pattern(request.engine), texts[0])
    return "" if has_mask else "this model needs a [MASK]."


def _columns(request: Request) -> OutputColumns:
    def values(masks: Sequence[Sequence[Candidate]]) -> list[Any]:
        """With several masks, their tokens side by side and the product of their probabilities."""
        cells: list[Any] = []
        for rank in zip(*masks, strict=True):
            cells += " ".join(each.token for each in rank), math.prod(each.score for each in rank)
        return cells

    count = min(request.top_k or 1, len(request.engine.tokenizer))
    return OutputColumns(kind.ranked_types(count), values, ranked=True)


KIND = HeadKind(
    NAME,
    lambda config, head: EveryToken(config),
    title="MLM head",
    labelled=False,
    predict=_predict,
    columns=_columns,
    as_json=lambda _, masks: {"masks": [list(map(vars, mask)) for mask in masks]},
    text_counts=range(1, 2),
    fault=_fault,
    reads_whole=True,
    graph=_graph,
)
