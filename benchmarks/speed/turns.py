"""Lets processes take turns, so that a noisy machine is noisy for all, and tabulates them."""

import json
import os
import pathlib
import re
import select
import statistics
import subprocess
import sys
import time


def serve(work, untimed=dict):
    """A side's main loop. `work(steps)` gives the counts of a turn, once all of it is done."""
    for line in sys.stdin:
        began = time.perf_counter()
        counts = work(int(line))
        seconds = time.perf_counter() - began
        print(json.dumps({"seconds": seconds, "peak": peak()} | counts | untimed()), flush=True)


def peak(process="self"):
    """The most resident bytes so far. getrusage would count the parent's too."""
    status = pathlib.Path(f"/proc/{process}/status").read_text()
    return 1024 * int(found[1]) if (found := re.search(r"VmHWM:\s*(\d+)", status)) else 0


def alternate(sides, steps, turns, warm_up, deadline=None):
    """`sides` has a command and more environment for each name. Gives each one's turns.

    With a `deadline`, a side that fails, or has not warmed up by then, has none.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    shared = os.environ | {"STEPS": str(warm_up + steps * turns)}
    running = {
        name: subprocess.Popen(list(map(str, command)), env=shared | more, **pipes)
        for name, (command, more) in sides.items()
    }

    def answer(name, by=None):
        output, seconds = running[name].stdout, by and max(0, by - time.monotonic())
        line = select.select([output], [], [], seconds)[0] and output.readline()
        if not line and not deadline:
            sys.exit(f"{name} failed.")
        if not line:
            running.pop(name).kill()
        return [json.loads(line)] if line else []

    found = {name: [] for name in sides}
    try:
        for process in running.values():
            print(warm_up, file=process.stdin)
        for name in list(running):
            answer(name, deadline)
        for _ in range(turns):
            for name, process in list(running.items()):
                print(steps, file=process.stdin)
                found[name] += answer(name)
    finally:
        for process in running.values():
            process.kill()
            process.wait()
    return found


def whole(command, more):
    """One turn that is a process from its start to its end."""
    began, most = time.perf_counter(), 0
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(list(map(str, command)), env=os.environ | more, **pipes)
    while True:
        most = max(most, peak(process.pid))
        try:
            output, _ = process.communicate(timeout=0.1)
            break
        except subprocess.TimeoutExpired:
            continue
    if process.returncode:
        sys.exit(output)
    return {"seconds": time.perf_counter() - began, "peak": most, "output": output}


def table(found, time_unit="s"):
    """Ours are named bert_jax. The peer is the fastest other side, or else the first."""
    for name in [name for name in found if not found[name]]:
        yield [name, "failed, or not compiled in time", "", "", "", ""]
        del found[name]
    if not found:
        return
    rated = {
        name: [turn.get("tokens", 1) / turn["seconds"] for turn in turns]
        for name, turns in found.items()
    }
    peers = [name for name in rated if "bert_jax" not in name]
    best = max(statistics.median(rated[name]) for name in peers or [*rated][:1])
    # Peak FLOP/s is measured between our turns, and the FLOPs are counted by our step.
    ours = next(iter(found.values()))
    matrix_rate = statistics.median(turn.get("matrix_rate", 0) for turn in ours)
    flops = sum(turn.get("flops", 0) / turn.get("tokens", 1) for turn in ours) / len(ours)
    for name, rates in rated.items():
        median, speed = statistics.median(rates), "tokens" in ours[0]
        shown = [
            f"{x:,.{int(median < 100)}f}" if speed else f"{1 / x:.{1 + (1 / median < 10)}f}"
            for x in (median, *sorted(rates))
        ]
        low, high = (shown[1], shown[-1]) if speed else (shown[-1], shown[1])
        yield [
            name,
            f"{shown[0]} {ours[0].get('unit', 'tokens') + '/s' if speed else time_unit}",
            f"{low} to {high}",
            f"{median / best:.2f}",
            f"{max(turn['peak'] for turn in found[name]) / 1e9:.2f}",
            f"{median * flops / matrix_rate:.0%} of {matrix_rate / 1e9:,.0f} GFLOP/s"
            if flops
            else "",
        ]
