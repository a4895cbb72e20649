"""Several trainers in one loop: each ends as it does alone, and all are checkpointed at the same step."""

import signal
from dataclasses import replace

import pytest
import torch

from benchmarks.planted import PlantedDictionary
from sae import InputError, TrainConfig
from sae.runs.directory import RunDirectory
from sae.training import listeners
from sae.training.batch import TrainingBatch
from sae.training.listeners import Checkpointer, MetricsLogger
from sae.training.loop import run_training_loop
from sae.training.trainer import Trainer, initialize_trainers

STEP_COUNT = 40
BATCH_SIZE = 64


def create_job(d, is_transcoder=False, **settings):
    """A plan and its batches."""
    rows = PlantedDictionary(d=d, width=32, l0=3).sample_activations(STEP_COUNT * BATCH_SIZE)
    if is_transcoder:
        rows = torch.cat([rows, rows.flip(1).relu()], 1)
    config = TrainConfig(width=48, batch_size=BATCH_SIZE, tokens=len(rows), device="cpu", **{"l0": 4} | settings)
    return config.create_plan(d), [TrainingBatch.from_rows(part, d) for part in rows.split(BATCH_SIZE)]


def create_trainers(jobs):
    plans, batch_lists = zip(*jobs, strict=True)
    return initialize_trainers(plans, zip(*batch_lists, strict=True))


def assert_equal_to_training_alone(trainer, job):
    plan, batches = job
    expected = Trainer.from_sample(plan, batches)
    for batch in batches:
        expected.train_batch(batch)
    torch.testing.assert_close(trainer.state.gather_tensors(), expected.state.gather_tensors(), atol=0, rtol=0)
    assert trainer.compute_metrics() == expected.compute_metrics()


@pytest.fixture
def jobs():
    return [
        create_job(16),
        create_job(16, arch="topk", l0=6),
        create_job(24, is_transcoder=True, arch="jumprelu"),
        create_job(16, arch="matryoshka", seed=1),
    ]


@pytest.fixture
def checkpoint_at_every_synchronization(monkeypatch):
    monkeypatch.setattr(listeners, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(listeners, "MAX_CHECKPOINT_TIME_FRACTION", float("inf"))


def test_each_trainer_ends_with_the_weights_that_it_reaches_alone(jobs):
    trainers, batches = create_trainers(jobs)
    assert run_training_loop(trainers, batches) == {}
    for trainer, job in zip(trainers, jobs, strict=True):
        assert_equal_to_training_alone(trainer, job)


@pytest.mark.usefixtures("checkpoint_at_every_synchronization")
def test_all_trainers_are_logged_and_checkpointed_at_the_same_steps(jobs):
    logged = []
    saved = []
    logger = MetricsLogger(0, lambda index, metrics: logged.append((metrics["step"], index)), lambda *_: None)
    checkpointer = Checkpointer(lambda index, trainer: saved.append((trainer.step, index)))
    run_training_loop(*create_trainers(jobs), [logger, checkpointer])
    assert logged == [(step, index) for step in (10, 20, 30, 40) for index in range(4)]
    assert saved == logged[:-4]


def test_an_interrupt_between_two_trainers_saves_all_at_one_step_and_they_resume_exactly(jobs, tmp_path):
    trainers, batches = create_trainers(jobs)
    directories = [RunDirectory(tmp_path / str(index)) for index in range(len(jobs))]
    train_batch = trainers[1].train_batch

    def train_batch_and_interrupt(batch):
        train_batch(batch)
        if trainers[1].step == 17:
            signal.raise_signal(signal.SIGINT)

    trainers[1].train_batch = train_batch_and_interrupt
    checkpointer = Checkpointer(lambda index, trainer: directories[index].write_checkpoint(trainer, None))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            run_training_loop(trainers, batches, [checkpointer])
    finally:
        signal.signal(signal.SIGINT, previous_handler)

    resumed_trainers = [
        Trainer.from_checkpoint(trainer.plan, directory.restore_checkpoint(trainer.plan))
        for trainer, directory in zip(trainers, directories, strict=True)
    ]
    assert [trainer.step for trainer in resumed_trainers] == [17] * 4
    run_training_loop(resumed_trainers, batches)
    for trainer, job in zip(resumed_trainers, jobs, strict=True):
        assert_equal_to_training_alone(trainer, job)


def test_a_trainer_that_diverges_stops_alone_and_is_reported(jobs):
    jobs[1] = create_job(16, learning_rate=1e30)
    trainers, batches = create_trainers(jobs)
    reported = {}
    failures = run_training_loop(trainers, batches, on_divergence=reported.__setitem__)
    assert list(failures) == [1] and reported == failures
    assert trainers[1].step < STEP_COUNT
    assert f"diverged by step {trainers[1].step};" in str(failures[1])
    for index in (0, 2, 3):
        assert_equal_to_training_alone(trainers[index], jobs[index])


@pytest.mark.usefixtures("checkpoint_at_every_synchronization")
def test_a_divergence_found_by_a_checkpoint_stops_only_that_trainer(jobs):
    trainers, batches = create_trainers(jobs[:2])
    saved = []

    def corrupt_encoder(group, is_interrupted):
        if group.step == 20:
            trainers[0].state.encoder.weight[0, 0] = torch.nan

    checkpointer = Checkpointer(lambda index, trainer: saved.append((trainer.create_checkpoint().step, index)))
    assert list(run_training_loop(trainers, batches, [corrupt_encoder, checkpointer])) == [0]
    assert saved == [(10, 0), (10, 1), (20, 1), (30, 1)]
    assert_equal_to_training_alone(trainers[1], jobs[1])


def test_no_more_batches_are_read_once_every_trainer_has_diverged():
    trainers, batches = create_trainers([create_job(16, learning_rate=1e30)])
    assert list(run_training_loop(trainers, batches)) == [0]
    assert len(list(batches)) == STEP_COUNT - trainers[0].step > 0


@pytest.mark.parametrize("steps", [(0, 20, 17), (20, 10, 40), (30, 0, 0)])
def test_a_trainer_that_is_ahead_skips_batches_and_is_not_logged_until_its_own_step(jobs, steps):
    jobs = jobs[:3]
    restored_trainers = {}
    for index, ((plan, batches), step) in enumerate(zip(jobs, steps, strict=True)):
        if step:
            trainer = Trainer.from_sample(plan, batches)
            for batch in batches[:step]:
                trainer.train_batch(batch)
            restored_trainers[index] = Trainer.from_checkpoint(plan, trainer.create_checkpoint())
    step_batches = zip(*(batches[min(steps) :] for _, batches in jobs), strict=True)
    trainers, step_batches = initialize_trainers([plan for plan, _ in jobs], step_batches, restored_trainers)
    logged = []
    logger = MetricsLogger(min(steps), lambda index, metrics: logged.append((metrics["step"], index)), lambda *_: None)
    assert run_training_loop(trainers, step_batches, [logger]) == {}
    assert sorted(logged) == [(step, index) for step in (10, 20, 30, 40) for index in range(3) if step > steps[index]]
    for trainer, job, step in zip(trainers, jobs, steps, strict=True):
        assert trainer.step == STEP_COUNT
        if step < STEP_COUNT:
            assert_equal_to_training_alone(trainer, job)


def test_trainers_with_different_step_counts_are_refused(jobs):
    plan, batches = jobs[0]
    trainers, batches = create_trainers([jobs[0], (replace(plan, step_count=30), batches)])
    with pytest.raises(InputError, match=r"got \[40, 30\]"):
        run_training_loop(trainers, batches)
