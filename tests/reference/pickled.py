"""Writes pickled/: the same awkward tensors in each of torch's forms, and as safetensors.

Run it with torch installed.
"""

import collections
import pathlib

import safetensors.torch
import torch

torch.manual_seed(0)
table = torch.randn(6, 4)
tensors = collections.OrderedDict(
    table=table,
    tied=table,
    transposed=table.T,
    sliced=table[1:5:2, 1:],
    parameter=torch.nn.Parameter(torch.randn(3)),
    half=torch.randn(2, 3).half(),
    brain=torch.randn(2, 3).bfloat16().T,
    double=torch.randn(2, 1, 2).double(),
    scalar=torch.tensor(1.5),
    empty=torch.zeros(0, 3),
    position_ids=torch.arange(4).expand(2, 4),
)
tensors._metadata = {"": {"version": 1}}
(folder := pathlib.Path(__file__).with_name("pickled")).mkdir(exist_ok=True)
torch.save(tensors, folder / "zip.bin")
torch.save(dict(tensors), folder / "protocol4.bin", pickle_protocol=4)
torch.save(tensors, folder / "older.bin", _use_new_zipfile_serialization=False)
copies = {
    name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()
}
safetensors.torch.save_file(copies, folder / "same.safetensors")
