"""What `--show` prints: the config as a run would resolve it. The workdir stays as it is."""

import os
import tempfile

from etils import epath

from bert_jax import paths
from bert_jax.checking.subject import Data
from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.runner import resume
from bert_jax.runner.run import checked_workdir
from bert_jax.runtime import devices, hosts, process


def preview(draft: Draft, workdir: epath.Path) -> list[str]:
    checked_workdir(draft, workdir)
    remarks, fsdp = [], draft["mesh.fsdp"]
    if hosts.cluster(os.environ) is not None:  # Its devices would wait for the other hosts.
        process.leave_accelerators_alone()
        remarks.append("# This is for one host's CPU. bert-jax check chooses for the devices.")
        fsdp = 1
    with tempfile.TemporaryDirectory() as scratch:
        data = Data(draft, workdir, paths.absolute(scratch))
        data.locate()
        data.open(devices.make_mesh(fsdp))
    if data.lack:
        cause = data.lack.partition("\n")[0]
        remarks.append(f"# The data was not read, and may change the defaults. {cause}")
    return [*remarks, *draft.lines()]


def check_same_data(draft: Draft, workdir: epath.Path) -> None:
    """Refuses, as a resume would, if the run in the workdir had these settings and other data."""
    with tempfile.TemporaryDirectory() as scratch, process.quiet_logger("bert_jax"):
        data = Data(draft, workdir, paths.absolute(scratch))
        data.locate()
        try:
            earlier = resume.earlier_run(workdir, draft)
        except UserError:
            return
        job, _ = data.open(devices.make_mesh(1), reads_checkpoint=False)
        if earlier and not data.lack:
            resume.check_same_data(workdir, earlier, job.config, job.task)
