"""What makes transformers faster, for the peers' scripts."""

import functools

import torch
import turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def product(x, weight):
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class OneDNNLinear(torch.autograd.Function):
    """On some processors oneDNN's products are far faster than the default ones."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return product(grad, weight.T), product(grad.flatten(0, -2).T, x.flatten(0, -2).T)


def use_onednn(model):
    def forward(layer, x):
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else layer.weight.dtype
        y = OneDNNLinear.apply(x.to(dtype), layer.weight.to(dtype))
        return y if layer.bias is None else y + layer.bias.to(dtype)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(forward, layer)


def trainer(model, how, loss_of, rate):
    """Gives the function that takes one step on a batch, and its optimizer."""
    model.to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-6, fused=True)
    if "onednn" in how:
        use_onednn(model)
    mode = "reduce-overhead" if "graphs" in how else None
    loss_of = torch.compile(loss_of, mode=mode) if "compiled" in how else loss_of

    def step(batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in how):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def serve(work):
    """As `turns.serve`. On a GPU a turn waits for it, and the memory is its own."""

    def waited(steps):
        counts = work(steps)
        torch.cuda.synchronize()
        return counts | {"peak": torch.cuda.max_memory_allocated()}

    turns.serve(waited if DEVICE == "cuda" else work)
