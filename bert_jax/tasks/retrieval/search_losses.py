"""The losses of embedding models and rerankers. Each gives a metric's (total, count).

Shapes: E examples, K members of one, T distinct texts (with 0 for none), D width, P known texts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bert_jax.data.search_batches import unfolded
from bert_jax.model.encoder import Batch
from bert_jax.scoring.nearest import similarities, similarity

Loss = tuple[jax.Array, jax.Array]

_QUERIES_AT_ONCE = 256
_ABSENT = -1e30


class ListOutputs(NamedTuple):
    """A whole batch of `ListBatcher`, with the model's output for each text."""

    outputs_TxD: jax.Array
    members_ExK: jax.Array
    labels_ExK: jax.Array
    known_ExP: jax.Array

    @classmethod
    def of(cls, outputs_BxSxD: jax.Array, batch: Batch, size: int) -> "ListOutputs":
        members, labels, known = (unfolded(batch[k], size) for k in ("members", "labels", "known"))
        table = jnp.zeros((members.size + 1, outputs_BxSxD.shape[-1]))
        return cls(
            table.at[batch["numbers"]].set(outputs_BxSxD).at[0].set(0), members, labels, known
        )

    def scores(self, kind: str, scale: float) -> jax.Array:
        """[E, K - 1]: of each first member with the others."""
        vectors_ExKxD = self.outputs_TxD[self.members_ExK]
        return scale * similarity(kind, vectors_ExKxD[:, :1], vectors_ExKxD[:, 1:])


def in_batch(batch: ListOutputs, kind: str, scale: float) -> Loss:
    """Cross-entropy of each query's positive among the batch's distinct documents."""
    numbers_N, count = batch.members_ExK[:, 1:].ravel(), len(batch.outputs_TxD)
    places_N = jnp.arange(len(numbers_N))
    # A document counts at its first place. Texts that are none have a place past the end.
    first_T = jnp.full(count, len(numbers_N)).at[numbers_N].min(places_N).at[0].set(len(numbers_N))
    counts_N, documents_NxD = first_T[numbers_N] == places_N, batch.outputs_TxD[numbers_N]

    @jax.checkpoint
    def block(examples: tuple[jax.Array, jax.Array]) -> jax.Array:
        members_QxK, known_QxP = examples
        scores_QxN = scale * similarities(kind, batch.outputs_TxD[members_QxK[:, 0]], documents_NxD)
        query_Q, positive_Q = jnp.arange(len(members_QxK)), first_T[members_QxK[:, 1]]
        seen_QxN = jnp.broadcast_to(counts_N, scores_QxN.shape)
        seen_QxN = seen_QxN.at[query_Q[:, None], first_T[known_QxP]].set(False, mode="drop")
        seen_QxN = seen_QxN.at[query_Q, positive_Q].set(True)
        logits_QxN = jnp.where(seen_QxN, scores_QxN, _ABSENT)
        return optax.softmax_cross_entropy_with_integer_labels(logits_QxN, positive_Q)

    # In blocks, so that memory does not grow with the square of the batch.
    size = len(batch.members_ExK)
    height = min(size, _QUERIES_AT_ONCE)
    at_MxQ = jnp.arange(-(-size // height) * height).reshape(-1, height) % size
    losses = jax.lax.map(block, (batch.members_ExK[at_MxQ], batch.known_ExP[at_MxQ]))
    return losses.ravel()[:size].sum(), jnp.float32(size)


def cosent(batch: ListOutputs, kind: str, scale: float) -> Loss:
    """log(1 + the sum of exp(s_a - s_b)) over the pairs where a is labelled lower than b."""
    scores_E, labels_E = batch.scores(kind, scale)[:, 0], batch.labels_ExK[:, 1]
    gaps_ExE = jnp.where(labels_E[:, None] < labels_E, scores_E[:, None] - scores_E, _ABSENT)
    return jax.nn.softplus(jax.nn.logsumexp(gaps_ExE)), jnp.float32(1)


def kl(batch: ListOutputs, kind: str, scale: float) -> Loss:
    """From the teacher's softmax over a query's documents to the model's."""
    present = batch.members_ExK[:, 1:] > 0
    ours, theirs = (
        jax.nn.log_softmax(jnp.where(present, x, _ABSENT))
        for x in (batch.scores(kind, scale), batch.labels_ExK[:, 1:])
    )
    return jnp.sum(jnp.exp(theirs) * (theirs - ours)), jnp.float32(len(present))


def margin_mse(batch: ListOutputs, kind: str, scale: float) -> Loss:
    """Squared error of the positive's lead over each negative (Hofstätter et al. 2020)."""
    errors, present = batch.scores(kind, scale) - batch.labels_ExK[:, 1:], batch.members_ExK > 0
    return jnp.sum(present[:, 2:] * (errors[:, :1] - errors[:, 1:]) ** 2), present[:, 2:].sum()


def pointwise(batch: ListOutputs) -> Loss:
    logits_ExK, present = batch.outputs_TxD[batch.members_ExK, 0], batch.members_ExK > 0
    losses = optax.sigmoid_binary_cross_entropy(logits_ExK, batch.labels_ExK)
    return jnp.sum(present * losses), present.sum()


def listwise(batch: ListOutputs) -> Loss:
    """ListNet (Cao et al. 2007). The labels of a list add up to 1."""
    logits_ExK = jnp.where(batch.members_ExK > 0, batch.outputs_TxD[batch.members_ExK, 0], _ABSENT)
    return -jnp.sum(batch.labels_ExK * jax.nn.log_softmax(logits_ExK)), jnp.float32(len(logits_ExK))


# By the values of `objective.distillation` and `objective.loss`.
DISTILLATION = {"kl": kl, "margin_mse": margin_mse}
RERANKING = {"pointwise": pointwise, "listwise": listwise}
