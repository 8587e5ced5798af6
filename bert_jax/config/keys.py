"""The keys of every task. docs/reference/config.md is generated from the declarations."""

from bert_jax.config.key import Key, Resume
from bert_jax.model.config import DIRECTIONS, DTYPES, GELUS, POSITIONS, SIZES

BRANCH, MOVABLE, FREE = Resume.BRANCH, Resume.MOVABLE, Resume.FREE
INCIDENTAL = Resume.INCIDENTAL
STEPS, SHARE = (0, 2**31 - 1), (0, 1)

# fmt: off
COMMON = (
    Key("task", "", "The task that the config file is for. `default_config` sets it."),
    Key("name", "", "The name of the default workdir.", INCIDENTAL),
    Key("mode", "train", "What the run does.", FREE, ("train", "eval", "predict")),
    Key("init", "", "The source of the starting weights, which brings its shape and tokenizer. "
        "If it is empty, the weights are random.", MOVABLE),
    Key("resume_from", "", "`WORKDIR@STEP`: a new workdir takes that step's weights and optimizer "
        "state, and goes on from there. It may be left out when that workdir is resumed."),
    Key("vocab", "", "The tokenizer for random weights, unless `data.dir` has one; or that for "
        "`model.replace_vocab`.", MOVABLE),
    Key("lowercase", bool, "Overrides the casing that the source records or its vocabulary shows."),
    Key("seed", 0, "Seeds new weights, the data order and dropout.", BRANCH, range=STEPS),

    Key("model.size", "base", "The number of layers and the width, by name. With `init`, this key "
        "and those down to `model.direction` are not used.", choices=SIZES),
    Key("model.layers", int, "Overrides the size's number of layers.", range=(1, 1024)),
    Key("model.width", int, "Overrides the size's hidden width.", range=(1, 65536)),
    Key("model.heads", int, "Attention heads. If unset, one for every 64 of the width.",
        range=(1, 1024)),
    Key("model.mlp_width", int, "If unset, four times the width.", range=(1, 262144)),
    Key("model.max_positions", int, "The longest input. If unset, 512, or the family's own.",
        range=(8, 65536)),
    Key("model.positions", "learned", "`rotary` and `alibi` act inside attention, in addition to "
        "the learned table. transformers cannot load them.", choices=POSITIONS),
    Key("model.gelu", "erf", "The exact form, as in BERT's release, or the approximation.",
        choices=GELUS),
    Key("model.family", "bert", "The [architecture](../how-to/family.md#load-a-released-model), by "
        "its `model_type`."),
    Key("model.embedding_width", int, "The width of narrower embeddings, which are then projected.",
        range=(1, 65536)),
    Key("model.direction", "both", "What a token can attend to. Any value but `both` needs "
        "`objective.name=lm`.", choices=DIRECTIONS),
    Key("model.dropout", 0.1, "The dropout rate of the hidden states. If unset, that of `init`.",
        range=(0, 0.99)),
    Key("model.attention_dropout", float, "The dropout rate of the attention weights. If unset, "
        "`model.dropout` where that is set, or else that of `init`.", range=(0, 0.99)),

    Key("data.dir", "", "The folder of the records, or of the task's files.", MOVABLE),
    Key("data.train", "", "Training files, globs, or a comma-separated list of them.", MOVABLE),
    Key("data.dev", "", "The files of the held-out split, named as for `data.train`.", MOVABLE),
    Key("data.encoding", "", "Any codec of Python's, such as `cp1251`, for text files that are not "
        "UTF-8 and have no byte order mark. Evaluation takes that of training only for the files "
        "of training.", MOVABLE),

    Key("train.steps", 0, "The number of updates. Where a config file sets this or `train.epochs`, "
        "setting the other one overrides it.", FREE, range=STEPS),
    Key("train.epochs", 3.0, "Passes over the data, which in pre-training is the first phase's. If "
        "unset, small data of your own gets more of them.", FREE),
    Key("train.batch_size", 32, "The size of one update over all devices: rows in pre-training, "
        "examples in fine-tuning.", range=(1, 2**20)),
    Key("train.accumulation", 1, "Computes each update and each batch of an evaluation in up to "
        "this many chunks. If unset, in as few as fit in memory.", INCIDENTAL,
        range=(1, 2**16)),
    Key("train.freeze_layers", int, "The embeddings and this many of the lowest layers do not "
        "change, and take no part in the backward pass.", range=(0, 1024)),
    Key("train.dtype", "auto", "The precision of matrix multiplications. `auto` is bfloat16 on "
        "TPUs and on GPUs from Ampere on.", FREE, ("auto", *DTYPES)),
    Key("train.remat", False, "Recomputes each layer in the backward pass, to save memory. If "
        "unset, it does so when even one row would not fit.", INCIDENTAL),
    Key("train.scan", bool, "Compiles the layers as one loop. If unset, an accelerator does so "
        "with `train.remat`, below 5,000 steps, or if a step would not fit in memory.", INCIDENTAL),
    Key("train.fused_attention", True, "Uses a fused attention kernel where the settings allow.",
        INCIDENTAL),
    Key("train.spike_patience", int, "The steps that a loss spike may last before the run stops "
        "as diverged. If unset, 1% of the steps, but from 20 to 1,000. With 0, only values that "
        "are not finite stop it.", INCIDENTAL, range=STEPS),
    Key("mesh.fsdp", 1, "The number of devices that share one copy of the weights and optimizer "
        "state: a divisor of a slice's devices, or -1 for all of them.", INCIDENTAL,
        range=(-1, 2**16)),

    Key("optimizer.name", "adamw", "`adamw` or `lamb` as in BERT's code, or the name of any other "
        "optimizer in `optax` or `optax.contrib`.", BRANCH),
    Key("optimizer.learning_rate", 1e-4, "The peak learning rate. If unset, it follows the size "
        "of the model in fine-tuning and in further pre-training on text.", BRANCH),
    Key("optimizer.schedule", "linear", "What follows the warmup. `linear` is BERT's: the peak "
        "times 1 - step/steps. `wsd` holds the peak, then decays linearly.", BRANCH,
        ("linear", "cosine", "wsd")),
    Key("optimizer.warmup", 0.1, "The share of the steps in which the rate rises from 0.", BRANCH,
        range=SHARE),
    Key("optimizer.warmup_steps", 0, "The warmup in steps, in place of that share. It stays the "
        "same in a branch of another length.", BRANCH, range=STEPS),
    Key("optimizer.decay_share", float, "For `wsd`, the share of the steps in which the rate "
        "falls. If unset, 0.1.", BRANCH, range=SHARE),
    Key("optimizer.decay_power", 1.0, "The schedule's decay factor is raised to this power.",
        BRANCH),
    Key("optimizer.bias_correction", True, "Adam's bias correction, which BERT's code leaves out.",
        BRANCH),
    Key("optimizer.beta1", float, "optax's `b1`. If unset, the optimizer's own, which is 0.9 for "
        "`adamw` and `lamb`.", BRANCH, range=(0, 0.999999)),
    Key("optimizer.beta2", float, "optax's `b2`. If unset, the optimizer's own, which is 0.999 for "
        "`adamw` and `lamb`.", BRANCH, range=(0, 0.999999)),
    Key("optimizer.momentum", float, "Muon's `beta`, or the `momentum` of SGD and others. If "
        "unset, the optimizer's own.", BRANCH, range=(0, 0.999999)),
    Key("optimizer.epsilon", float, "optax's `eps`, in optimizers that have `b2`. If unset, the "
        "optimizer's own, which is 1e-6 for `adamw` and `lamb`.", BRANCH, range=(1e-30, 1)),
    Key("optimizer.weight_decay", float, "Weight decay, which biases and LayerNorm do not get. If "
        "unset, the optimizer's own, which is 0.01 for `adamw` and `lamb`.", BRANCH),
    Key("optimizer.clip_norm", 1.0, "Clips the gradient's global norm. 0 turns that off.", BRANCH),
    Key("optimizer.layer_decay", 1.0, "Each layer's learning rate as a share of that of the layer "
        "above.", BRANCH, range=SHARE),

    Key("log.every", 100, "The steps between lines of the log.", INCIDENTAL, range=(1, STEPS[1])),
    Key("log.profile_at", 0, "Profiles five steps from this one on.", INCIDENTAL),
    Key("eval.every", 0, "The steps between evaluations. With 0, fine-tuning evaluates after each "
        "epoch. Every run evaluates at its end.", FREE),
    Key("eval.at_start", False, "Also scores every split before training.", FREE),
    Key("checkpoint.every", 1000, "The steps between checkpoints.", INCIDENTAL),
    Key("checkpoint.keep", 3, "The number of recent checkpoints to keep.", INCIDENTAL,
        range=(1, STEPS[1])),
    Key("checkpoint.keep_every", 0, "Checkpoints at multiples of this step stay for good, even if "
        "a resumed run leaves this key out.", INCIDENTAL),
    Key("checkpoint.keep_best", True, "Fine-tuning and further pre-training on text keep the "
        "checkpoint with the best dev score. A model that has the head already competes as step 0. "
        "If unset, `classify` and `ner` keep the last of a new head when dev has under 200 "
        "examples.", FREE),
    Key("checkpoint.export", False, "At the end, writes the model as a Hugging Face folder, "
        "`WORKDIR/exports/STEP`.", INCIDENTAL),
)
# fmt: on
