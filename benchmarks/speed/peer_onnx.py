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
        # The mask in the form that the optimiser knows, so that it fuses attention.
        bias = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        return self.bert.encoder(self.bert.embeddings(ids, types), bias).last_hidden_state


def export(name, sample, file):
    """`sample` is a padded batch of tensors. It gives transformers' model."""
    model, inputs = States(name).eval(), tuple(sample[key] for key in INPUTS)
    axes = {key: {0: "rows", 1: "length"} for key in INPUTS}
    torch.onnx.export(model, inputs, file, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    return model.bert


def fused(file, target):
    model = optimizer.optimize_model(str(file), "bert")
    model.save_model_to_file(str(target))
    print(target, {kind: n for kind, n in model.get_fused_operator_statistics().items() if n})
    return target
