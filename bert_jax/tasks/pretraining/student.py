"""The model that distillation starts from, with its teacher's weights beside its own."""

import dataclasses

import numpy as np

from bert_jax.errors import UserError
from bert_jax.families import FAMILIES, family_of
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.model.roles import TEACHER
from bert_jax.storage.source import Source, checked_params


def student_of(teacher: Source, layers: int | None = None) -> Source:
    """Half as deep by default, with evenly spaced layers of the teacher: 0, 2, 4, 7, 9, 11 of 12.

    A BERT gives a DistilBERT. Any other family keeps its architecture, as DistilRoBERTa does.
    """
    c = teacher.config
    layers = layers or max(1, c.layers // 2)
    if layers > c.layers:
        raise UserError(f"model.layers is {layers}, and the teacher has {c.layers}. Lower it.")
    taken = np.linspace(0, c.layers - 1, layers).round().astype(int).tolist()
    config = dataclasses.replace(c, layers=layers, read_layers=())
    if len(c.layer_kinds) > 1:
        config = dataclasses.replace(config, layer_kinds=tuple(map(c.kind_of, taken)))
    # The student's family has no settings for an unusual LayerNorm or narrow embeddings.
    usual = c.norm_epsilon == EncoderConfig.norm_epsilon and not c.embedding_width
    if usual and (family := family_of(c).student):
        config = dataclasses.replace(config, family=family, **FAMILIES[family].fields)

    def read_params() -> Params:
        found = _teaching_params(teacher)
        theirs = found["encoder"]
        names = c.stacks["both"]
        encoder = {name: part for name, part in theirs.items() if name not in names}
        for name, place in zip(names, taken, strict=False):
            encoder[name] = theirs[names[place]]
        if c.type_count and not config.type_count:
            # Every token of a single text has type 0, so the positions can carry its embedding.
            first = encoder.pop("types")["embedding"][0]
            encoder["positions"] = {"embedding": theirs["positions"]["embedding"] + first}
        return found | {"encoder": encoder}

    return Source(teacher.name, config, teacher.tokenizer, read_params)


def with_teacher(student: Source, teacher: Source) -> Source:
    """Checkpoints then hold the teacher too, so that a run resumes without its files."""
    same_table = student.config.vocab_size == teacher.config.vocab_size
    if not same_table or student.tokenizer.fingerprint != teacher.tokenizer.fingerprint:
        raise UserError(f"init has another vocabulary than {teacher.name}. Leave out init.")
    shape = dataclasses.replace(teacher.config, read_layers=())
    return dataclasses.replace(
        student,
        read_params=lambda: student.read_params() | {TEACHER: _teaching_params(teacher)},
        objective=dataclasses.replace(student.objective, teacher=shape),
    )


def _teaching_params(teacher: Source) -> Params:
    found = checked_params(teacher)
    if "mlm" not in found:
        raise UserError(f"{teacher.name} has no MLM head to learn from. Name another teacher.")
    return {part: found[part] for part in ("encoder", "mlm")}
