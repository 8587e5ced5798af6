"""Starts the hosts of a test's pod: real processes on loopback, with real collectives."""

import os
import pathlib
import socket
import subprocess
import sys

# The JAX index of the process with each id at the coordinator.
INDICES = {2: (1, 0), 4: (2, 0, 3, 1)}


def pod(count, arguments, scratch, devices=4, absent=(), **last_host):
    """Runs the devices on `count` hosts, each in a folder of its own. Gives statuses and logs.

    The last host gets the other keywords as variables, which host_process.py describes.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = {}
    for index in (index for index in range(count) if index not in absent):
        (home := scratch / f"host{index}").mkdir(exist_ok=True)
        environment = os.environ | {
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "JAX_NUM_PROCESSES": str(count),
            "JAX_PROCESS_ID": str(index),
            "JAX_NUM_CPU_DEVICES": str(devices // count),
            "PROCESS_INDEX": str(INDICES[count][index]),
        }
        if index == count - 1:
            environment |= {name: str(value) for name, value in last_host.items()}
        command = [sys.executable, pathlib.Path(__file__).with_name("host_process.py"), *arguments]
        with (home / "log").open("w") as log:
            processes[home] = subprocess.Popen(
                command, env=environment, cwd=home, stdout=log, stderr=log
            )
    try:
        statuses = [process.wait(timeout=240) for process in processes.values()]
    finally:
        for process in processes.values():
            process.kill()
    return statuses, [(home / "log").read_text() for home in processes]
