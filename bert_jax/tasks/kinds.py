"""For each value of `config.task`: what builds it, and what outlines it for the compiler."""

from bert_jax.tasks import classify, glue, ner, pretrain, squad, swag, transfer

BUILDERS = {
    "pretrain": pretrain.build,
    "glue": glue.build,
    "classify": classify.build,
    "squad": squad.build,
    "swag": swag.build,
    "ner": ner.build,
    "xnli": transfer.build_xnli,
    "xquad": transfer.build_xquad,
}
OUTLINES = {
    "pretrain": pretrain.outline,
    "glue": classify.outline,
    "classify": classify.outline,
    "squad": squad.outline,
    "swag": swag.outline,
    "ner": ner.outline,
    "xnli": classify.outline,
    "xquad": squad.outline,
}
