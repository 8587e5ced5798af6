"""Writes a model's weights again as older releases have them: MODEL FOLDER"""

import json
import pathlib
import shutil
import sys

import torch
import transformers as hf

source, top = map(pathlib.Path, sys.argv[1:])
tensors = hf.BertForPreTraining.from_pretrained(source).state_dict()  # The decoder is tied.
old = {
    name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
        "LayerNorm.bias", "LayerNorm.beta"
    ): x
    for name, x in tensors.items()
}
for name, is_zip, shards in ("zip", True, 1), ("older", False, 1), ("shards", True, 3):
    folder = shutil.copytree(source, top / name, ignore=shutil.ignore_patterns("*.safetensors"))
    files = [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)]
    places = {
        key: files[i % shards] if shards > 1 else "pytorch_model.bin" for i, key in enumerate(old)
    }
    for file in set(places.values()):
        own = {key: x for key, x in old.items() if places[key] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization=is_zip)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
