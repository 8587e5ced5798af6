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


def export():
    import peer_onnx  # It imports torch, which would count in the timed side's memory.

    sample = tokenizer(texts[:4], padding=True, return_tensors="pt")
    model = peer_onnx.export(name, sample, graph)
    session = onnxruntime.InferenceSession(peer_onnx.fused(name, graph, graph))
    (states,) = session.run(None, {key: sample[key].numpy() for key in peer_onnx.INPUTS})
    wanted = model(**sample).last_hidden_state.detach().numpy()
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
