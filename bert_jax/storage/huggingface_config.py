"""Between an `EncoderConfig` and the `config.json` of transformers, by the family's own rules."""

from collections.abc import Iterable
from typing import Any

from etils import epath

from bert_jax.errors import UserError
from bert_jax.families import FAMILIES, family_of
from bert_jax.model.config import EncoderConfig

# These belong to a run or to a head, so an export need not carry them.
_NOT_EXPORTED = ("dropout", "attention_dropout", "read_layers")


def encoder_config(theirs: dict[str, Any], file: epath.Path | str) -> EncoderConfig:
    def chosen(key: str, choices: Iterable[Any]) -> Any:
        values = list(choices)
        if (value := theirs.get(key, values[0])) not in values:
            raise UserError(
                f"{file}: {key} is {value!r}, and bert_jax has only "
                f"{', '.join(map(str, values))}. Name another model."
            )
        return value

    family = FAMILIES[chosen("model_type", (k for k, f in FAMILIES.items() if f.class_name))]
    gelu = family.activations[chosen(family.activation_key, family.activations)]
    for key, values in family.supported.items():
        chosen(key, values)
    try:
        fields = {**family.fields, **family.read_config(theirs)}
        return EncoderConfig(family=family.name, gelu=gelu, **fields)
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{file} does not describe a BERT: {error!r}. Correct it.") from None


def their_config(config: EncoderConfig) -> dict[str, Any]:
    """The other way round. It refuses a model that its family in transformers cannot hold."""
    family = family_of(config)
    if config.direction != "both" or not family.class_name:
        cause = f"is of the family {family.name}"
        if config.direction != "both":
            cause = f"reads one way (model.direction={config.direction})"
        raise UserError(
            f"This model {cause}, for which transformers has no encoder, so it cannot be "
            "exported. Use its workdir as init, or in load."
        )
    names = [name for name, gelu in family.activations.items() if gelu == config.gelu]
    theirs = {"model_type": family.name, **family.write_config(config)}
    theirs[family.activation_key] = [*names, *family.activations][0]

    back = encoder_config(theirs, "The export").architecture()
    for key, own in config.architecture().items():
        if own != back[key] and key not in _NOT_EXPORTED:
            raise UserError(
                f"This model has model.{key}={own}, and transformers' {family.class_name} has only "
                f"{back[key]}. Pre-train with model.{key}={back[key]} to export."
            )
    return theirs
