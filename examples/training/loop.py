"""The training loop. A step depends only on the seed and its number, so a run resumes exactly."""

import argparse
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import Tensor, nn
from tqdm import tqdm

from fastconvlstm.models.checkpoints import CHECKPOINT, Model, checkpoint_of, read_checkpoint
from training.command_line import UsageError, check_loss
from training.saving import write_tensors

CHECKPOINT_SECONDS = 30


@dataclass
class Task:
    """What a script hands to `fit`."""

    model: Model
    optimizer: torch.optim.Optimizer
    steps: int
    sample_count: int
    batch_size: int
    load_batch: Callable[[Tensor], tuple[Tensor, ...]]  # sample indices to the arguments of `loss`
    loss: Callable[..., Tensor]
    learning_rate: Callable[[int], float]  # of a step
    held_out_count: int
    held_out_batch_size: int
    predict: Callable[[Tensor], Tensor]  # held-out indices to predictions
    accuracy: Callable[[Tensor], float]  # of the predictions for all held-out samples
    evaluate_every: int
    clip_groups: Sequence[Sequence[nn.Parameter]] = ()
    clip_norm: float = 5.0


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # one for each step done
    accuracies: list[tuple[int, float]] = field(default_factory=list)  # by steps done
    cpu_seconds: float = 0.0


@contextlib.contextmanager
def accelerator_for(options: argparse.Namespace) -> Iterator[Accelerator]:
    # Under torchrun, accelerate joins CPU processes into one run only if told to use the CPU.
    on_cpu = options.cpu or not torch.accelerator.is_available()
    if on_cpu and options.mixed_precision == "fp16":
        raise UsageError("--mixed-precision: expected no or bf16 on the CPU, got fp16")
    accelerator = Accelerator(cpu=on_cpu, mixed_precision=options.mixed_precision)
    if options.batch_size < accelerator.num_processes:
        raise UsageError(
            f"--batch-size: expected at least one sample for each of the "
            f"{accelerator.num_processes} processes, got {options.batch_size}"
        )
    yield accelerator
    accelerator.end_training()


def cosine_decay(peak: float, steps: int, warm_up: int = 0) -> Callable[[int], float]:
    def learning_rate(step: int) -> float:
        return (
            peak * min((step + 1) / (warm_up + 1), 1) * (1 + math.cos(math.pi * step / steps)) / 2
        )

    return learning_rate


def fit(accelerator: Accelerator, task: Task, folder: Path, seed: int) -> tuple[Tensor, History]:
    """Trains from the folder's checkpoint, if any, and returns the last held-out predictions.

    Held-out accuracy is only recorded: it never picks a checkpoint or stops the run.
    """
    objective, optimizer = accelerator.prepare(_Objective(task), task.optimizer)
    history = _restore(accelerator, task, folder / CHECKPOINT)
    cpu_start = time.process_time() - history.cpu_seconds
    saved_at = time.monotonic()
    predictions = None
    progress = tqdm(
        range(len(history.losses), task.steps),
        desc=folder.name,
        initial=len(history.losses),
        total=task.steps,
        mininterval=1,
        disable=not accelerator.is_main_process,
    )
    for step in progress:
        history.losses.append(_train_step(accelerator, task, objective, optimizer, seed, step))
        done = step + 1
        if evaluate := done % task.evaluate_every == 0 or done == task.steps:
            predictions = _predict_held_out(accelerator, task)
            history.accuracies.append((done, task.accuracy(predictions)))
        status = f"loss {np.mean(history.losses[-20:]):.3f}"
        if history.accuracies:
            status += f", held out {history.accuracies[-1][1]:.1%}"
        progress.set_postfix_str(status, refresh=False)
        if evaluate or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            history.cpu_seconds = time.process_time() - cpu_start
            _save(accelerator, task, history, folder / CHECKPOINT)
            saved_at = time.monotonic()
    if predictions is None:
        predictions = _predict_held_out(accelerator, task)
    accelerator.free_memory()
    return predictions, history


class _Objective(nn.Module):
    """DistributedDataParallel and autocast see only what happens inside `forward`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.loss = task.model, task.loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(*batch)


def batch_indices(sample_count: int, batch_size: int, seed: int, step: int) -> Tensor:
    """The samples of a step, from an endless run of shuffled epochs."""
    first_epoch, offset = divmod(step * batch_size, sample_count)
    epochs = range(first_epoch, first_epoch + math.ceil((offset + batch_size) / sample_count))
    orders = [np.random.default_rng([seed, epoch]).permutation(sample_count) for epoch in epochs]
    return torch.from_numpy(np.concatenate(orders)[offset : offset + batch_size])


def _train_step(
    accelerator: Accelerator, task: Task, objective: nn.Module, optimizer: Any, seed: int, step: int
) -> float:
    rank, processes = accelerator.process_index, accelerator.num_processes
    torch.manual_seed(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    indices = batch_indices(task.sample_count, task.batch_size, seed, step)[rank::processes]
    for group in optimizer.param_groups:
        group["lr"] = task.learning_rate(step)
    objective.train()
    loss = objective(*send_to_device(task.load_batch(indices), accelerator.device))
    # Gradients are averaged over processes, whose shares of the batch may differ by one.
    loss = loss * (len(indices) * processes / task.batch_size)
    mean_loss = accelerator.reduce(loss.detach(), "mean").item()
    check_loss(mean_loss, step)
    optimizer.zero_grad()
    accelerator.backward(loss)
    if task.clip_groups:
        accelerator.unscale_gradients(optimizer)
    for parameters in task.clip_groups:
        nn.utils.clip_grad_norm_(parameters, task.clip_norm)
    optimizer.step()
    return mean_loss


@torch.no_grad()
def _predict_held_out(accelerator: Accelerator, task: Task) -> Tensor:
    task.model.eval()
    shares = torch.arange(task.held_out_count).tensor_split(accelerator.num_processes)
    batches = shares[accelerator.process_index].split(task.held_out_batch_size)
    with accelerator.autocast():
        mine = [task.predict(indices).cpu() for indices in batches if len(indices)]
    return torch.cat(gather_object(mine))


def _save(accelerator: Accelerator, task: Task, history: History, path: Path) -> None:
    if not accelerator.is_main_process:
        return
    training = {"history": asdict(history)}
    if len(history.losses) < task.steps:  # a finished run keeps only what prediction needs
        training["optimizer"] = task.optimizer.state_dict()
        if accelerator.scaler is not None:
            training["scaler"] = accelerator.scaler.state_dict()
    write_tensors(path, checkpoint_of(task.model) | {"training": training})


def _restore(accelerator: Accelerator, task: Task, path: Path) -> History:
    if not path.exists():
        return History()
    checkpoint = read_checkpoint(path)
    if not (training := checkpoint.get("training")):
        raise UsageError(f"{path}: expected the checkpoint of a run to resume, got only a model")
    task.model.load_state_dict(checkpoint["weights"])
    if "optimizer" in training:
        task.optimizer.load_state_dict(training["optimizer"])
    if "scaler" in training:
        accelerator.scaler.load_state_dict(training["scaler"])
    history = History(**training["history"])
    accelerator.print(f"Resuming {path.parent} after step {len(history.losses)}.")
    return history
