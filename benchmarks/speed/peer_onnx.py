"""A BERT encoder through torch's exporter, and a file through ONNX Runtime's BERT optimiser."""

import torch
import transformers
from onnxruntime.transformers import optimizer

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


class States(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

    def forward(self, ids, mask, types):
        return self.bert(ids, attention_mask=mask, token_type_ids=types).last_hidden_state


def export(name, sample, file):
    """`sample` is a padded batch of tensors. It gives transformers' model."""
    model, inputs = States(name).eval(), tuple(sample[key] for key in INPUTS)
    axes = {key: {0: "rows", 1: "length"} for key in INPUTS}
    torch.onnx.export(model, inputs, file, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    return model.bert


def fused(name, file, target):
    """The optimiser cannot tell the number of heads from torch's file."""
    config = transformers.AutoConfig.from_pretrained(name)
    model = optimizer.optimize_model(
        str(file), "bert", config.num_attention_heads, config.hidden_size
    )
    model.save_model_to_file(str(target))
    assert model.get_fused_operator_statistics()["Attention"], f"{file} is not fused."
    return target
