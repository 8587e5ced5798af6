"""Score predictions as the task's official script does, and print JSON."""

import argparse
import json
import logging

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.io.datasets.squad import read_json, read_questions
from bert_jax.io.tables import File
from bert_jax.scoring.squad import squad_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", choices=["squad"])
    parser.add_argument("data", metavar="DATA.json", help="version 1.1 or 2.0")
    parser.add_argument("predictions", metavar="PREDICTIONS.json", help="the answer for each id")
    parser.add_argument(
        "--encoding", default="", metavar="CODEC", help="of all text files; default: UTF-8"
    )


def run(args: argparse.Namespace) -> None:
    questions = read_questions([File(f, args.encoding) for f in paths.find_files(args.data)])
    answers = read_json(File(paths.absolute(args.predictions), args.encoding))
    if not isinstance(answers, dict) or not all(isinstance(a, str) for a in answers.values()):
        raise UserError(f"{args.predictions} must map ids to answers, as predictions.json does.")
    missing = sum(question.id not in answers for question in questions)
    if missing == len(questions):
        raise UserError(f"{args.predictions} answers no question of {args.data}. Check both paths.")
    if missing:
        logging.getLogger(__name__).warning("%d questions have no prediction and score 0.", missing)
    counts = {"examples": len(questions), "missing": missing}
    print(json.dumps(squad_scores(questions, answers) | counts, indent=2))
