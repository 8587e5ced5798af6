"""Print the mean and spread of runs for each setting, and the GLUE average."""

import argparse
from collections.abc import Sequence

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.io import output, plots
from bert_jax.runtime import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workdirs", nargs="+", metavar="WORKDIR", help="or a folder of them, such as a sweep's")
    add("--csv", metavar="FILE", help="also write the table, with every score")
    add("--plot", metavar="FILE", help="also draw learning curves: .png, .svg or .pdf")
    choices = "steps", "tokens", "flops", "time"
    add("--against", choices=choices, default="steps", help="the curves' x-axis; default: steps")


def run(args: argparse.Namespace) -> None:
    process.leave_accelerators_alone()
    show(args.workdirs, args.csv, args.plot, args.against)


def show(
    places: Sequence[paths.PathLike], csv: str = "", plot: str = "", against: str = "steps"
) -> None:
    from bert_jax.sweeps import curves, report, trials

    if plot:
        output.format_of(plot, plots.FORMATS, "--plot")
    found = trials.find_trials(places)
    # A sweep's pre-training is a row in the table of its fine-tunings, not a task of its own.
    starts = {trial.config["init"] for trial in found if trial.results}
    found = [t for t in found if t.folder.name != "pretrained" or str(t.folder) not in starts]
    for trial in found:
        if not trial.splits:
            why = "without dev scores" if trial.finished else "unfinished"
            print(f"Left out, {why}: {trial.folder}")
    if not (settings := report.settings([trial for trial in found if trial.splits])):
        raise UserError("No run has dev scores yet. Let one finish.")
    print(report.table(settings))
    if csv:
        with output.file(csv, report.is_table) as stream:
            stream.write(report.as_csv(settings).encode())
    if plot:
        plots.save(plot, "bert-jax report", lambda: curves.figure(settings, against))
