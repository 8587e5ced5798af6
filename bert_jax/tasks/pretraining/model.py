"""The model that pre-training starts from, with any new positions, tokens or teacher."""

from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.errors import UserError
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source
from bert_jax.tasks.common.starting_model import named_or_random
from bert_jax.tasks.pretraining.lengthen import can_take_window, lengthened, needs_window
from bert_jax.tasks.pretraining.new_tokens import with_tokens, with_vocabulary
from bert_jax.tasks.pretraining.student import student_of, with_teacher
from bert_jax.text.tokenizer import Tokenizer


def open_model(draft: Draft, fallback: Tokenizer | None) -> Source:
    config = draft.locked()
    model, teacher_name = config.model, config.objective.teacher
    for key in "rope_theta", "window":
        if model[key] and not model.lengthen:
            raise UserError(f"model.{key} goes with model.lengthen. Use the longer config.")
    if model.replace_vocab and not (config.init and config.vocab):
        raise UserError("model.replace_vocab gives init the tokenizer of vocab. Set both.")
    if model.lengthen and not config.init:
        raise UserError("There is no model to make longer. Set init.")
    if model.add_tokens and not config.init:
        raise UserError("model.add_tokens adds to the vocabulary of init. Set init.")

    teacher = open_source(teacher_name, config.lowercase) if teacher_name else None
    if model.replace_vocab:
        source = open_source(config.init, config.lowercase)
        source = with_vocabulary(source, open_tokenizer(config.vocab, config.lowercase))
    elif teacher and not config.init:
        source = student_of(teacher, model.layers)
    else:
        source = named_or_random(draft, fallback)
    is_longer_already = config.mode != "train" and source.objective.earlier_limit
    if model.lengthen and not is_longer_already:
        _choose_window(draft, source)
        source = lengthened(source, config.data.max_length, model.rope_theta, draft["model.window"])
    source = with_tokens(source, model.add_tokens, config.data.encoding)
    return with_teacher(source, teacher) if teacher else source


def _choose_window(draft: Draft, source: Source) -> None:
    if not draft.is_unset("model.window"):
        return
    if can_take_window(source):
        window = min(rules.WINDOW, source.config.max_positions // 2)
        draft.choose("model.window", window, "a token sees no repeated position")
    elif needs_window(source.config) and draft["mode"] == "train":
        raise UserError(
            f"{source.name} cannot be given a window, since its layers are not BERT's. Without "
            "one, a longer table of positions undoes most of what it has learnt. Name another "
            "init, or set model.window=0 and train for tens of thousands of steps."
        )


def check_objective(config: ConfigDict, source: Source) -> None:
    name, direction = config.objective.name, source.config.direction
    if (name == "lm") == (direction == "both"):
        raise UserError(
            f"objective.name is {name}, and model.direction of {source.name} is {direction}. "
            "A one-way model goes with the objective lm, and any other with the rest."
        )
    if config.objective.teacher and name != "distil":
        raise UserError("objective.teacher goes with objective.name=distil. Use distilbert.py.")
