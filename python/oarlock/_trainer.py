"""The public `Trainer`."""

import json
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from . import _files, _module, _optimizer
from ._batch import Batch
from ._job import Job
from ._native import Error, Session
from ._programs import Programs
from ._stopping import WATCH
from ._tensors import BY_NAME, DTYPES, unpacked

COMPUTED = (torch.float32, torch.bfloat16, torch.float64)


class Trainer:
    """Trains an unchanged module on the ranks of this job. Every rank makes the same calls.

    The trainer takes the module's weights at its first step, and the module has none until
    `model.load_state_dict(trainer.state_dict())`.

    Args:
        model: Any module that `torch.export` can capture.
        optimizer: A `torch.optim` AdamW, Adam or SGD. Its groups are read at every step.
        loss: `loss(model, *args, **kwargs)` gives a scalar. By default it is the `loss` of what
            the model returns.
        parallel: `auto` lets the planner choose. `data`, `fsdp`, `tensor`, `pipeline`, `context`
            or `expert` puts all ranks on that kind of parallelism.
        mesh: A mix of those kinds, such as `"data=2,tensor=2"` or `{"data": 2, "tensor": 2}`.
        micro_batches: The parts in which a batch is taken, which does not change the result.
        memory_limit: The most memory for each rank, in bytes or as in `"1500MiB"`.
        clip: The largest global norm of the gradients.
        device: `cpu`, or `cuda` for a GPU on each rank.
        dtype: That of the forward and backward passes: `f32` or `bf16`. By default, the module's.
        checkpoint_dir: Resumes from there. Saves there at intervals, when the program ends, and on
            SIGINT, SIGTERM or SIGUSR1.
        checkpoint_every: The steps from one checkpoint to the next. The default is 1,000.
        weights: A folder of safetensors files, for a module on the meta device.
        local_rows: Whether each rank passes only its own rows of the global batch.

    Attributes:
        rank: This rank's index, from 0.
        world_size: The number of ranks.
        grad_norm: The norm of the last step's gradients before clipping, or None.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        loss: Callable[..., Tensor] | None = None,
        parallel: str = "auto",
        mesh: str | Mapping[str, int] | None = None,
        micro_batches: int | None = None,
        memory_limit: int | str | None = None,
        clip: float | None = None,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        weights: str | os.PathLike[str] | None = None,
        local_rows: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` is a {type(model).__name__}, and not a torch.nn.Module")
        if loss is not None and not callable(loss):
            raise TypeError("`loss` must be a function of the model and the batch")
        if str(device) not in ("cpu", "cuda"):
            raise ValueError(
                f"`device` is `{device}`, and not cpu or cuda; each rank picks its GPU"
            )
        for name, count in [
            ("micro_batches", micro_batches),
            ("checkpoint_every", checkpoint_every),
        ]:
            if count is not None and (type(count) is not int or not 0 < count < 2**63):
                raise ValueError(f"`{name}` is {count!r}, and not a positive whole number")
        if clip is not None and not 0 < clip < math.inf:
            raise ValueError(f"`clip` is {clip}, and not a positive finite number")
        if checkpoint_every is not None and checkpoint_dir is None:
            raise ValueError("`checkpoint_every` needs a `checkpoint_dir`")
        if isinstance(mesh, Mapping):
            mesh = ",".join(f"{name}={size}" for name, size in mesh.items())
        tensors = _module.weights_of(model)
        _module.check(tensors)
        _optimizer.groups_of(optimizer, tensors)
        computed = computed_dtype(dtype, tensors)
        files = _files.Files(model, tensors, None if weights is None else Path(weights))

        job = self._job = Job.on(str(device))
        self._directory = None if checkpoint_dir is None else Path(checkpoint_dir).resolve()
        options = {
            "parallel": str(parallel),
            "mesh": None if mesh is None else str(mesh),
            "micro_batches": micro_batches,
            "memory_limit": None if memory_limit is None else str(memory_limit),
            "clip": None if clip is None else float(clip),
            "dtype": DTYPES[computed],
            "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
            "checkpoint_every": checkpoint_every,
            "local_rows": bool(local_rows),
        }
        types = {name: f"{it.tensor.dtype}{list(it.tensor.shape)}" for name, it in tensors.items()}
        given = {"checkpoint_dir": checkpoint_dir is not None, "weights": weights is not None}
        job.agree("Trainer", {f"`{k}`": str(it) for k, it in (options | given | types).items()})
        if self._directory:
            WATCH.release(self._directory)
        everything: dict[str, Any] = options | {
            "checkpoint_dir": self._directory and str(self._directory),
            "seed": job.gather(torch.initial_seed())[0],
            "buffers": [name for name, it in tensors.items() if not it.is_parameter],
            "shapes": {name: it.tensor.shape for name, it in tensors.items()},
        }
        self._session = Session(job.native, json.dumps(everything))

        self.rank, self.world_size = job.rank, job.size
        self.grad_norm: float | None = None
        self._loss, self._optimizer, self._local_rows = loss or own_loss, optimizer, local_rows
        self._has_unsaved_steps = self._is_closed = False
        self._last: int | None = None
        files.make_buffers()
        self._weights = _module.Weights(model, job, self._session)
        self._state = _optimizer.State(optimizer, job, self._session)
        self._programs = Programs(job, self._weights, computed)
        if self.steps_done > 0:
            self._adopt_checkpoint()
        else:
            files.load(self._weights)
        if self._directory:
            WATCH.add(self._directory, self)

    @property
    def steps_done(self) -> int:
        """The steps so far, with those of a run that was resumed."""
        return self._session.steps_done()

    def step(self, /, *args: Any, **kwargs: Any) -> float:
        """Trains on one batch, which goes to the loss. Returns the loss before the update."""
        batch = Batch(args, kwargs)
        number, groups = self._prepare("step", self._loss, batch)
        self._last, had_unsaved = number, self._has_unsaved_steps
        self._has_unsaved_steps = True
        try:
            loss, self.grad_norm = self._session.step(number, batch.packed, groups)
        except Error:
            self._has_unsaved_steps = had_unsaved
            raise
        if self._directory and (requests := list(filter(None, self._job.gather(WATCH.request)))):
            self.save()
            if self.rank == 0:
                print(f"stopped and saved at step {self.steps_done}", file=sys.stderr)
            WATCH.stop(requests[0])
        return loss

    def evaluate(self, /, *args: Any, **kwargs: Any) -> float:
        """The loss of one batch, with the module in eval mode. Nothing changes."""
        batch = Batch(args, kwargs)
        with eval_mode(self._weights.module):
            number, _ = self._prepare("evaluate", self._loss, batch)
        return self._session.evaluate(number, batch.packed)

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the module returns in eval mode, with whole tensors on every rank."""
        batch = Batch(args, kwargs)
        with eval_mode(self._weights.module):
            number, _ = self._prepare("predict", outputs, batch)
        tensors = map(unpacked, self._session.predict(number, batch.packed))
        program = self._programs.known[number]
        leaves = [next(tensors) if it is Tensor else it for it in program.results]
        return pytree.tree_unflatten(leaves, program.structure)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The plan of a step on this batch, or on the last one, and each transfer that it makes."""
        if args or kwargs:
            return self._session.explain(*self._prepare("explain", self._loss, Batch(args, kwargs)))
        if self._last is None:
            raise Error("`explain` needs a batch, since no step has been taken")
        groups = self._begin("explain")
        return self._session.explain(self._last, json.dumps(groups))

    def state_dict(self) -> dict[str, Any]:
        """Whole tensors on every rank, as the module's own `state_dict` would have them."""
        self._begin("state_dict")
        self._take(lends=False)
        return self._weights.state_dict()

    def optimizer_state_dict(self) -> dict[str, Any]:
        """Whole tensors on every rank, as the optimizer's own `state_dict` would have them."""
        self._begin("optimizer_state_dict")
        self._take(lends=False)
        lent = self._optimizer.state
        try:
            self._optimizer.state = _optimizer.whole_state(self._optimizer)
            return self._optimizer.state_dict()
        finally:
            self._optimizer.state = lent

    def save(self) -> None:
        """Writes a checkpoint of the last step, and waits until it is on disk."""
        if self._directory is None:
            raise Error("there is nowhere to save: give the trainer a `checkpoint_dir`")
        self._begin("save")
        if self.steps_done > 0:
            self._session.save()
        self._has_unsaved_steps = False

    def close(self) -> None:
        """Saves any checkpoint, and gives the module and the optimizer their state back."""
        if self._is_closed:
            return
        self._begin("close")
        if self._directory:
            WATCH.release(self._directory)
        self._take(lends=False)
        self._weights.give_back(self._weights.all)
        self._optimizer.state = _optimizer.whole_state(self._optimizer)
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception the other ranks are elsewhere, so it closes only a job of one."""
        if kind is None or (self.world_size == 1 and self._directory is None):
            self.close()

    def _begin(self, call: str, batch: Batch | None = None) -> list[dict[str, Any]]:
        """Checks that all ranks make this call, and gives the optimizer's groups."""
        if self._is_closed:
            raise Error("this trainer is closed")
        self._weights.refresh()
        is_training = call in ("step", "explain")
        groups = _optimizer.groups_of(self._optimizer, self._weights.all) if is_training else []
        if self.world_size > 1:
            terms = batch.terms(self._local_rows) if batch else {}
            self._job.agree(call, terms | _optimizer.terms(groups))
        return groups

    @torch.inference_mode(False)
    def _prepare(self, call: str, function: Callable[..., Any], batch: Batch) -> tuple[int, str]:
        """The number of the batch's graph, and the groups as JSON."""
        groups = self._begin(call, batch)
        if self._local_rows:
            batch.join_rows(self._job)
        listed = (name for group in groups for name in group["parameters"])
        with torch._C.DisableTorchFunctionSubclass():
            trained = [it for it in listed if self._weights.all[it].tensor.requires_grad]
        # A model that is refused here still has its weights.
        number = self._programs.number(function, batch, trained)
        if number == self._last and call != "step" and not groups:
            self._last = None
        self._take(lends=True)
        if call != "explain":
            self._programs.known[number].assign()
        return number, json.dumps(groups)

    def _take(self, lends: bool) -> None:
        """Takes any values that the module or the optimizer has been given."""
        tensors = self._weights.all
        own = [self._weights.pending(), self._state.pending(tensors)] if self.rank == 0 else None
        weights, state = self._job.gather(own)[0]
        self._weights.take(weights, lends)
        if state is not None:
            self._state.take(state, tensors)
        self._state.lend(tensors)

    def _adopt_checkpoint(self) -> None:
        """What the module and the optimizer have is older than the checkpoint."""
        self._weights.give_back(self._weights.kept)
        for name in self._weights.all:
            self._weights.lend(name)
        self._state.lend(self._weights.all)

    def _leave_directory(self) -> None:
        directory = self._directory
        if self._has_unsaved_steps and all(self._job.gather(directory and directory.is_dir())):
            try:
                self.save()
            except Error as error:
                # Its step has raised the cause already.
                if "the trainer has failed" not in str(error):
                    raise
        self._session.close_checkpoints()
        self._directory = None


def own_loss(model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    output = model(*args, **kwargs)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise Error(
            "the model returns no scalar `loss`; pass it labels, or give the trainer a function "
            "`loss(model, *args, **kwargs)`"
        )
    return loss


def outputs(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Without what holds tensors of its own, such as a cache of keys and values."""
    output = model(*args, **kwargs)
    return pytree.tree_map(
        lambda it: it if isinstance(it, Tensor | int | float | str) else None, output
    )


def computed_dtype(
    given: str | torch.dtype | None, tensors: dict[str, _module.Weight]
) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in tensors.values():
        sizes[weight.tensor.dtype] += weight.tensor.numel() * weight.is_parameter
    if given is None:
        usual = sizes.most_common(1)[0][0]
        if sizes[torch.float64]:
            return torch.float64
        return usual if usual in COMPUTED else torch.float32
    dtype = BY_NAME.get(given, getattr(torch, given, None)) if isinstance(given, str) else given
    if dtype not in COMPUTED:
        raise ValueError(f"`dtype` is {given!r}, and not f32 or bf16")
    if (dtype == torch.float64) != (sizes[torch.float64] > 0):
        raise ValueError("a step computes in f64 if, and only if, the module has f64 parameters")
    return dtype


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    modes = [(it, it.training) for it in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes:
            part.training = mode
