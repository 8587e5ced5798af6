"""ONNX Runtime on length-sorted batches, with the graph that its BERT optimiser makes."""

import json
import pathlib
import sys

import onnxruntime
import transformers
import turns

how, name, graph, file = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
texts = json.loads(pathlib.Path(file).read_text())
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def export():
    import torch
    from onnxruntime.transformers import optimizer

    class States(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids, mask, types):
            # The mask in the form that the optimiser knows, so that it fuses attention.
            bias = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
            return self.bert.encoder(self.bert.embeddings(ids, types), bias).last_hidden_state

    sample = tokenizer(texts[:4], padding=True, return_tensors="pt")
    axes = {key: {0: "rows", 1: "length"} for key in INPUTS}
    inputs = tuple(sample[key] for key in INPUTS)
    model = States().eval()
    torch.onnx.export(model, inputs, graph, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    fused = optimizer.optimize_model(graph, "bert")
    fused.save_model_to_file(graph)
    print({kind: count for kind, count in fused.get_fused_operator_statistics().items() if count})
    (states,) = onnxruntime.InferenceSession(graph).run(
        None, {k: sample[k].numpy() for k in INPUTS}
    )
    wanted = model.bert(**sample).last_hidden_state.detach().numpy()
    assert abs(states - wanted)[sample["attention_mask"].numpy() > 0].max() < 1e-3


def once():
    ids = sorted(tokenizer(texts)["input_ids"], key=len)
    size = int(how.removeprefix("batch"))
    for start in range(0, len(ids), size):
        batch = dict(tokenizer.pad({"input_ids": ids[start : start + size]}, return_tensors="np"))
        session.run(None, batch | {"token_type_ids": 0 * batch["input_ids"]})
    return sum(map(len, ids))


if how == "export":
    export()
else:
    session = onnxruntime.InferenceSession(graph)
    turns.serve(lambda steps: {"tokens": sum(once() for _ in range(steps))})
