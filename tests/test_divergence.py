"""The guard against divergence: on made-up curves, and in whole runs."""

import dataclasses
import json
import shlex

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support import REFERENCE, WORDS, configure, flags, logged, saved

import bert_jax
from bert_jax.main import main
from bert_jax.training.guard import Guard

PATIENCE = 50


def watch(losses, targets=600, phase_at=None, save_every=10):
    """Gives the guard, the steps with a spike, and the step at which it would stop the run."""
    guard, spikes = Guard(), []
    for step, loss in enumerate(map(float, losses), 1):
        guard.observe(step, loss, targets, int(bool(phase_at) and step > phase_at))
        spikes += [step] * (guard.spike_step is not None)
        if guard.has_lasted(step, PATIENCE):
            return guard, spikes, step
        if step % save_every == 0:  # As a pre-emption after each checkpoint would.
            guard.saved_step = step
            guard = Guard(**json.loads(json.dumps(dataclasses.asdict(guard))))
    return guard, spikes, None


@hypothesis.given(st.integers(0, 999), st.sampled_from([1, 4, 32]), st.booleans())
def test_noisy_fine_tuning_never_sets_it_off(seed, batch, regression):
    rng, progress = np.random.default_rng(seed), np.linspace(0, 1, 600)[:, None]
    if regression:  # Squared errors, in a target's own units.
        each = rng.normal(0, 3 - 2.5 * progress, (600, batch)) ** 2
    else:  # Of many classes: mostly right and cheap, or else wrong and dear.
        each = np.where(rng.random((600, batch)) < 0.6 - 0.58 * progress, 5, 0.01)
    guard, spikes, _ = watch(each.mean(1), targets=batch)
    assert not spikes and guard.healthy_step >= 400


def test_a_new_phase_has_its_own_level_and_is_still_watched():
    curve = [*np.linspace(10, 1.7, 200), *np.linspace(7, 1.5, 300)]
    assert watch(curve, phase_at=200)[1] == []
    assert watch(curve)[2] is not None  # The same jump within a phase.
    guard, _, stop = watch([*curve, *[7] * 100], phase_at=200)
    assert stop == 503 + PATIENCE and guard.healthy_step == 490


def test_a_collapse_to_token_frequencies_is_caught_and_costs_no_healthy_checkpoint(messages):
    healthy = np.linspace(10, 4.2, 200)
    guard, _, stop = watch([*healthy, *[7.5] * 400])
    assert stop == 203 + 5 * PATIENCE and guard.healthy_step == 190 and "spiked" in messages.text
    # From a new phase's first step on, it cannot be told from untrained positions.
    guard, _, stop = watch([*healthy, *[7.5] * 400], phase_at=200)
    assert stop is None and guard.earlier_healthy_step == 190
    assert watch([*healthy, 7.5, *[4.3] * 20], phase_at=200)[0].earlier_healthy_step is None


def test_a_new_phase_does_not_hide_a_divergence_that_began_before_it():
    assert watch([*[2] * 190, *[2200] * 100], phase_at=200)[2] == 191 + PATIENCE


def test_one_outlier_does_not_stop_a_run_whose_blocks_outlast_the_patience():
    assert watch([*[0.5] * 300, 900, *[0.5] * 300], targets=1)[2] is None


def test_a_passing_spike_gets_a_warning_and_no_more(messages):
    guard, spikes, stop = watch([*[2] * 100, *[9] * 30, *[2.1] * 100])
    assert spikes and stop is None and guard.healthy_step == 220
    assert messages.text.count("The loss has spiked to 9 at step 103, from about 2") >= 1
    assert watch([*[2] * 100, 50, *[2] * 20])[1] == [101]


@hypothesis.given(st.floats(1.002, 3), st.integers(1, 40))
def test_however_slowly_the_loss_rises_the_healthy_checkpoint_is_from_before(growth, save_every):
    curve = [*[7.0] * 50, *np.minimum(7 * growth ** np.arange(600.0), 2200)]
    guard, _, stop = watch(curve, save_every=save_every)
    assert stop and curve[guard.healthy_step] <= 7 * 1.25
    assert curve[guard.healthy_step + save_every] > 7 * 1.25  # And it is the last such.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer.learning_rate": 30}, "far above its earlier level"),
        ({"optimizer.learning_rate": 1e38, "optimizer.weight_decay": 1e30}, "not finite"),
    ],
    ids=["slowly", "to NaN"],
)
@pytest.mark.slow
def test_a_diverged_run_keeps_a_healthy_checkpoint_and_its_command_goes_on(
    pretraining, tmp_path, capsys, changes, cause
):
    keys = {"checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.keep_every": 0}
    keys |= {"train.steps": 60, "optimizer.warmup": 1}
    run = tmp_path / "my run"
    assert main(flags("tiny_cpu", pretraining | keys | changes, run)) == 3
    message = capsys.readouterr().err
    assert cause in message and "Traceback" not in message
    (healthy,), lines = saved(run), logged(run)
    assert len(lines) < 40 and not (run / "results.json").exists()
    if "not finite" not in cause:
        assert (
            "warning: The loss has spiked" in message and lines[-1]["loss"] > 10 * lines[0]["loss"]
        )
        assert lines[healthy]["loss"] < 1.3 * lines[0]["loss"]
    assert np.isfinite(bert_jax.load(run).encode(["a cat"])[0]).all()

    command = shlex.split(message.rpartition("python -m bert_jax.main")[2])
    assert f"--config.resume_from={run}@{healthy}" in command
    gentle = ["--config.optimizer.learning_rate=2e-3", "--config.optimizer.weight_decay=0"]
    assert main([*command, *gentle, "--config.checkpoint.every=0"]) == 0
    branch = tmp_path / "my run_retry"
    assert saved(branch) == [60] and logged(branch)[0]["step"] == healthy + 1
    assert logged(branch)[-1]["loss"] < 1.2 * lines[0]["loss"]


@pytest.mark.slow
def test_a_run_that_ends_far_above_its_level_is_no_result_unless_the_guard_is_off(
    pretraining, tmp_path
):
    keys = pretraining | {"optimizer.learning_rate": 30, "checkpoint.keep_every": 0}
    keys |= {"checkpoint.every": 0, "train.steps": 16}
    with pytest.raises(bert_jax.Diverged, match="at step 16(?s:.*)No checkpoint was seen"):
        bert_jax.run(configure("tiny_cpu", keys), tmp_path)
    assert bert_jax.run(configure("tiny_cpu", keys | {"train.spike_patience": 0}), tmp_path)["dev"]


@pytest.mark.slow
def test_fine_tuning_on_single_examples_with_wrong_labels_is_left_alone(tmp_path, messages):
    rng = np.random.default_rng(0)
    rows = [(f"{a} {b}", (a < "m") ^ (rng.random() < 0.1)) for a in WORDS for b in WORDS]
    keys = {"init": REFERENCE / "pretraining", "data.max_length": 16, "train.batch_size": 1}
    keys |= {"train.epochs": 6, "optimizer.learning_rate": 5e-3, "log.every": 1}
    bert_jax.run(configure("classify", keys), tmp_path, train=rows)
    late = [line["loss"] for line in logged(tmp_path)[-200:]]
    assert max(late) > 10 * np.median(late) and "spiked" not in messages.text
