"""The recipe as a function of the width, and the ladder that predicts a larger run."""

import dataclasses
import json
import re
import shlex

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REFERENCE, configure, initial_source

import bert_jax.main
from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.config import Draft, checked, flatten
from bert_jax.planning.plan import flops_in_chip_hour
from bert_jax.runner import defaults
from bert_jax.sweeps import scaling_law
from bert_jax.sweeps.forecast import Forecast
from bert_jax.sweeps.grid import config_of
from bert_jax.sweeps.ladder import Ladder
from bert_jax.sweeps.processes import Processes
from bert_jax.sweeps.scaling_law import Law, Point
from bert_jax.training.named_optimizers import OptimizerSettings
from bert_jax.training.optimizer import Optimizer
from bert_jax.training.schedule import Schedule

pytestmark = pytest.mark.usefixtures("one_device")

# Of the kind that Hoffmann et al. (2022) found.
TRUE = Law(4e9, 0.8, 2e11, 0.12)


def recipe(spec, **keys):
    return flatten(checked(configure(spec, {k.replace("_", ".", 1): v for k, v in keys.items()})))


@pytest.mark.parametrize(
    ("spec", "width", "shape"),
    [("modern", 768, (22, 12, 1152)), ("modern:large", 1024, (28, 16, 2624))],
)
def test_the_named_sizes_are_modernberts_and_lie_on_the_dial(spec, width, shape):
    named = recipe(spec)
    assert tuple(named[f"model.{key}"] for key in ("layers", "heads", "mlp_width")) == shape
    dialled = recipe("modern:small", model_width=width)
    differing = {key for key in named if named[key] != dialled[key]}
    # Without long rows, the same tokens take more steps.
    assert [x for x in differing if x.startswith("optimizer.")] == ["optimizer.warmup_steps"]
    assert not differing & {"train.init_std", "train.near_start", "train.batch_size"}


@given(st.integers(1, 31), st.integers(1, 31))
def test_a_wider_model_is_no_smaller_in_any_way_and_has_no_higher_rate(a, more):
    narrow, wide = (recipe("modern", model_width=64 * x) for x in (a, a + more))
    for key in "model.layers", "model.mlp_width", "train.batch_size", "data.vocab_size":
        assert narrow[key] <= wide[key], key
    for key in "optimizer.learning_rate", "train.init_std":
        assert narrow[key] >= wide[key], key
    assert narrow["optimizer.warmup_steps"] < narrow["train.steps"] / 4


@given(st.integers(16, 256))
def test_any_multiple_of_four_has_heads_that_divide_it(quarter):
    heads = Draft(configure("modern", {"model.width": 4 * quarter}))["model.heads"]
    assert heads >= 2 and 2 * quarter % heads == 0


def test_a_key_that_is_set_stays_and_the_batch_follows_the_budget():
    own = recipe("modern", model_width=256, model_layers=3, optimizer_learning_rate=0.5)
    assert (own["model.layers"], own["optimizer.learning_rate"]) == (3, 0.5)
    batches = [recipe("modern", train_tokens=x)["train.batch_size"] for x in (1e5, 1e9, 1e10)]
    assert batches == [32, 512, 2048]


def test_the_rate_for_random_weights_is_not_given_to_a_trained_model():
    def rate(key):
        draft = Draft(configure("modern", {key: REFERENCE / "pretraining"}))
        defaults.follow_model(draft, initial_source(draft.locked()))
        return draft["optimizer.learning_rate"]

    assert rate("vocab") == recipe("modern")["optimizer.learning_rate"] > 5 * rate("init")


def test_the_embedding_factor_moves_only_the_tables_further():
    encoder = initial_source(
        checked(configure("modern:small", {"vocab": REFERENCE / "pretraining"}))
    ).config
    ones = np.ones((4, 4), np.float32)
    params = {"encoder": {"tokens": {"embedding": ones}, "layer_0": {"mlp_in": {"kernel": ones}}}}

    def moved(factor):
        own = OptimizerSettings("muon", True, None, None, None, None, 0.1, 1, 1, 1, factor)
        optimizer = Optimizer(own, Schedule(9, 0.1, warmup=0), encoder)
        after, _ = optimizer.update(0, params, optimizer.init(params), params, 0.0)
        return np.array([float((1 - leaf).sum()) for leaf in jax.tree.leaves(after)])

    np.testing.assert_allclose(moved(3) / moved(1), [1, 3], rtol=1e-4)


class StandIn:
    """A ladder whose models have the usual FLOPs for their width."""

    arguments, tokens_in_records = ["--config=modern"], 10**12

    def size(self, width):
        return width**3

    def usual_tokens(self, width):
        return 10**6 * width


def runs_of(law, widths=(64, 128, 192, 256), noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    points = [Point(w, w**3, part * 10**5 * w) for w in widths for part in (1, 2, 3, 4)]
    return [dataclasses.replace(x, loss=law(x) * rng.normal(1, noise)) for x in points]


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_range_of_a_far_prediction_has_the_truth(seed):
    points = runs_of(TRUE, noise=0.001, seed=seed)
    test, far = scaling_law.hold_out(points), Point(512, 512**3, 5e8)
    assert test.is_new_width and test.distance == pytest.approx((256 / 192) ** 4)
    loss, low, high = scaling_law.predict(scaling_law.fit(points), test, far)
    assert low < TRUE(far) < high < 1.15 * low and loss == pytest.approx(TRUE(far), rel=0.03)


@pytest.mark.parametrize("widths", [(64, 128, 256), (64, 128, 192, 256)])
def test_the_largest_run_has_no_say_in_its_own_prediction(widths):
    *rest, largest = runs_of(TRUE, widths)
    spoilt = [*rest, dataclasses.replace(largest, loss=1.25 * largest.loss)]
    assert scaling_law.hold_out(spoilt).error == pytest.approx(-0.2, abs=0.002)
    with pytest.raises(UserError, match="predicts no other"):
        Forecast(StandIn(), spoilt).advice(largest)


def test_a_budget_buys_the_width_that_the_true_law_prefers_or_is_declined():
    forecast = Forecast(ladder := StandIn(), runs_of(TRUE))
    best = forecast.best_for(flops := 5e15)
    truth = min((Point(w, w**3, flops / w**3) for w in range(64, 1024, 64)), key=TRUE)
    assert best.width == truth.width and 0.99 * flops < best.flops <= flops
    command = shlex.split(forecast.advice(best)[-1])[3:]
    assert checked(config_of(command)).train.tokens == best.tokens

    for width, flops, message in [
        (256, 1e18, "not trusted past 100"),
        (256, 1e9, "less than any run"),
        (1024, 1e17, "widths from 64 to 768"),
        (768, 1e14, "no run had under"),
        (64, 1e16, "tokens at most"),
    ]:
        with pytest.raises(UserError, match=message):
            forecast.advice(forecast.of_width(width, flops))
    ladder.tokens_in_records = best.tokens / 8
    assert forecast.best_for(5e15).width > best.width
    with pytest.raises(UserError, match="would read the records 8.0 times"):
        forecast.advice(best)


def test_a_chip_hour_is_its_published_peak_at_that_share():
    assert flops_in_chip_hour("v5e-16", 50) == 197e12 * 3600 / 2


@given(st.integers(400, 10**6), st.sampled_from([64, 256, 768]))
@settings(max_examples=10)
def test_each_branch_starts_at_a_kept_step_before_any_decay(records, steps, width):
    ladder = Ladder("modern", [f"--config.data.dir={records}"], paths.absolute("/out"))
    long, *branches = ladder.runs(width, 32 * 32 * steps)
    first = checked(config_of(long.arguments))

    def decay_start(run):
        steps = run.point.tokens // (first.train.batch_size * 32)
        return Schedule.of(first.optimizer, steps).decay_start

    for run in branches:
        place, step = checked(config_of(run.arguments)).resume_from.split("@")
        assert place == f"/out/{long.name}" and int(step) % first.checkpoint.keep_every == 0
        assert first.optimizer.warmup_steps <= int(step) <= decay_start(run) <= int(step) + 1
        assert int(step) <= decay_start(long)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--widths=64,128"], "three or more"),
        (["--tokens=1e5,1e6"], "one for each"),
        (["--tokens=1e4"], "Raise --tokens to"),
        (["--tokens=1e9"], "would read the records"),
        (["--flops=nan"], "above 0"),
        (["--dollars=5"], "needs --topology"),
        (["--price=5"], "go with --dollars"),
        (["--config=classify"], "from random weights"),
        (["--config=roberta"], "optimizer.schedule=wsd"),
        (["--config.train.steps=5"], "sets train.steps itself"),
        (["--config.data.dir="], "bert-jax prepare"),
    ],
)
def test_a_faulty_ladder_is_refused_before_it_trains(flags, message, records, tmp_path, capsys):
    assert main(["scale", f"--output={tmp_path}/o", f"--config.data.dir={records}", *flags]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "o").exists()


@pytest.mark.slow
def test_a_ladder_is_shared_out_resumed_and_fitted(records, tmp_path, monkeypatch, capsys):
    started = []

    def in_this_process(_, folder, arguments, *__):
        started.append(folder)
        return "failed" * (
            len(started) == 2 or bert_jax.main.main([f"--workdir={folder}", *arguments])
        )

    monkeypatch.setattr(Processes, "run", in_this_process)
    keys = f"data.dir={records}", "model.layers=1", "optimizer.warmup_steps=1", "train.batch_size=4"
    command = ["scale", "--widths=8,12,16", "--tokens=1280", f"--output={tmp_path}"]
    command += [f"--config.{key}" for key in keys]
    assert main([*command, "--shard=0/3"]) == 1 and len(started) == 2
    assert main([*command, "--shard=0/3"]) == 0 and len(started) == 5
    assert "Other shards have runs left" in capsys.readouterr().err
    assert main([*command, "--flops=1e20"]) == 1 and len(started) == 13
    said = capsys.readouterr()
    assert "not trusted past 100" in said.err and "warning" not in said.err
    rows = re.findall(r"^(\d+) +([\d,]+) +\S+ +(\S+)", said.out, re.M)
    assert len(rows) == 12 and (tmp_path / "scale.png").exists()
    for width, tokens, loss in rows:
        folder = tmp_path / f"width{width}" / f"tokens{tokens.replace(',', '')}"
        results = json.loads((folder / "results.json").read_text())
        assert float(loss) == round(results["dev"]["mask_loss"], 3)
    assert main([*command, "--config.data.mask_rate=0.2"]) == 1
    assert "mask_rate was 0.3" in capsys.readouterr().err and len(started) == 13
