"""Batches, layouts, and what the trainer does besides stepping."""

import copy
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import oarlock
from oarlock import _programs
from oarlock._job import Job
from support import Classifier, Pair, adamw, assert_close, points, sgd, torch_step


@pytest.mark.parametrize("parallel", ["auto", "data", "tensor", "pipeline"])
def test_batches_of_any_size_in_micro_batches(parallel: str) -> None:
    pair = Pair(Classifier(), parallel=parallel, micro_batches=2)
    pair.train([points(rows) for rows in (7, 1, 7, 12, 1)])
    assert pair.captures == 3


def test_a_router_on_time_first_tokens_in_micro_batches() -> None:
    class Routed(Classifier):
        def forward(self, x: Tensor, y: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
            tokens = self.up(x).view(len(x), 2, 4).transpose(0, 1).reshape(-1, 4)
            return {"loss": tokens.topk(2).values.square().mean()}

    Pair(Routed(), parallel="data", micro_batches=2).train([points(7), points(7)])


def test_a_changed_argument_attribute_or_mode_is_captured_again(monkeypatch: Any) -> None:
    monkeypatch.setattr(_programs, "MOST_PROGRAMS", 2)
    pair = Pair(Classifier(norm=nn.BatchNorm1d))
    pair.train([points(), points() | {"weight": 0.5}])
    for model in pair.models:
        model.scale = 2.0
    with pytest.warns(UserWarning) if pair.trainer.rank == 0 else torch.enable_grad():
        pair.train([points()])
    for mode in (False, True):
        for model in pair.models:
            model.train(mode)
        pair.train([points()])
    assert (pair.captures, len(pair.trainer._programs.known)) == (4, 2)


def test_a_loss_may_hold_variables_and_parameters() -> None:
    def trained(step: Any) -> list[float]:
        torch.manual_seed(0)
        model, batch, strength, losses = Classifier(), points(), 0.0, []
        penalised = list(model.up.parameters())

        def loss(model: nn.Module) -> Tensor:
            return model(**batch)["loss"] + strength * sum(it.square().sum() for it in penalised)

        take = step(model, sgd(model), loss)
        for strength in (0.1, 0.1, 0.5):  # noqa: B007
            losses.append(take())
        return losses

    def in_torch(model: nn.Module, optimizer: Any, loss: Any) -> Any:
        def closure() -> Tensor:
            optimizer.zero_grad()
            (value := loss(model)).backward()
            return value

        return lambda: optimizer.step(closure).item()

    assert_close(
        trained(lambda a, b, loss: oarlock.Trainer(a, b, loss=loss).step), trained(in_torch)
    )


def test_what_a_module_keeps_in_python_is_followed_or_refused() -> None:
    class Warming(Classifier):
        def forward(self, x: Tensor, y: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
            self.scale = min(self.scale + 1, 3.0)
            return super().forward(x, y)

    pair = Pair(Warming(), parallel="data")
    pair.train([points() for _ in range(4)])
    assert (pair.model.scale, pair.captures) == (3, 3)
    model = Classifier()
    view = model.up.weight.detach()
    trainer = oarlock.Trainer(model, sgd(model), loss=lambda it: (it.up.weight * view).sum())
    with pytest.raises(oarlock.Error, match="view of `up.weight`"):
        trainer.step()


def test_a_recurrent_layer_is_captured_once() -> None:
    class Recurrent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gru = nn.GRU(3, 4, batch_first=True)

        def forward(self, x: Tensor) -> dict[str, Tensor]:
            return {"loss": self.gru(x)[0].square().mean()}

    pair, batch = Pair(Recurrent(), parallel="data"), {"x": torch.randn(4, 2, 3)}
    pair.train([batch] * 3)
    assert pair.captures == 1
    pair.model.load_state_dict(pair.trainer.state_dict())
    assert_close(pair.model(**batch), pair.reference(**batch))


def test_evaluating_predicting_and_explaining_change_nothing(job: Job) -> None:
    pair, batch = Pair(Classifier(norm=nn.BatchNorm1d), parallel="fsdp"), points()
    for _ in range(2):
        with torch.no_grad():
            want = pair.reference.eval()(**batch)
        with torch.inference_mode():
            assert_close(pair.trainer.evaluate(**batch), want["loss"].item())
        assert_close(pair.trainer.predict(**batch), want)
        text = pair.trainer.explain(**batch)
        assert pair.model.training and pair.reference.train()
        pair.train([batch])
    assert f"fsdp={job.size}" in text and "up.weight" in text
    assert ("all_gather" in text) == (job.size > 1)


def test_bf16_is_near_f32_and_keeps_wide_weights() -> None:
    Pair(Classifier(), dtype="bf16").train([points(), points()], tolerance=0.03)
    model, batch = Classifier().bfloat16(), points()
    start, batch["x"] = model.up.weight.clone(), batch["x"].bfloat16()
    trainer = oarlock.Trainer(model, torch.optim.Adam(model.parameters(), lr=2e-4))
    for _ in range(10):
        trainer.step(**batch)
        model.load_state_dict(trainer.state_dict())
    # Each step is below half of the gap between these weights' neighbours in bf16.
    assert (model.up.weight != start)[start.abs() > 0.1].float().mean() > 0.8


def test_a_module_in_f16_trains_in_f32() -> None:
    pair, batch = Pair(Classifier(norm=nn.BatchNorm1d).half(), parallel="data"), points()
    pair.reference.float()
    for _ in range(2):
        want = torch_step(
            pair.reference, pair.optimizers[1], batch | {"x": batch["x"].half().float()}
        )
        assert_close(pair.trainer.step(batch["x"].half(), batch["y"]), want)
    assert_close(pair.trainer.state_dict(), pair.reference.half().state_dict(), 2e-3)


def test_a_module_in_f64_trains_in_f64() -> None:
    batch = points()
    Pair(Classifier().double(), adamw).train([batch | {"x": batch["x"].double()}] * 2, 1e-10)


def test_a_module_never_shows_stale_weights(tmp_path: Path) -> None:
    pair, batch = Pair(Classifier(64), parallel="data"), points()
    first = copy.deepcopy(pair.model.state_dict())
    pair.train([batch])
    weight = pair.model.up.weight
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((64, 6), torch.float32, True)
    with torch._C.DisableTorchFunctionSubclass():
        assert weight.untyped_storage().nbytes() == 4
    for use in [
        lambda: pair.model(**batch),
        pair.model.state_dict,
        lambda: torch.save(pair.model, tmp_path / "model"),
        lambda: copy.deepcopy(pair.model),
        lambda: weight.data,
    ]:
        with pytest.raises(oarlock.Error, match="load_state_dict"):
            use()
    pair.model.load_state_dict(pair.trainer.state_dict())
    assert pair.model.up.weight is weight and type(weight) is nn.Parameter
    assert_close(pair.model(**batch), pair.reference(**batch))
    for model in pair.models:
        model.load_state_dict(first)
    pair.train([batch])
    with pytest.raises(oarlock.Error, match="load_state_dict"):
        pair.model(**batch)


def test_a_refusal_leaves_the_module_and_the_job_usable() -> None:
    model, batch = Classifier(), points()
    refused: list[tuple[dict[str, Any], dict[str, Any], str]] = [
        ({"parallel": "rows"}, batch, "`parallel`"),
        ({"mesh": {"data": 64}}, batch, "64 ranks"),
        ({"memory_limit": "a lot"}, batch, "`memory_limit`"),
        ({"dtype": "int8"}, batch, "`dtype`"),
        ({"clip": -1}, batch, "`clip`"),
        ({}, batch | {"weight": object()}, "`weight` is a object"),
        ({"loss": lambda it, x, y: torch.special.bessel_j0(it.up(x)).sum()}, batch, "bessel_j0"),
    ]
    for options, given, cause in refused:
        with pytest.raises((oarlock.Error, ValueError), match=cause):
            oarlock.Trainer(model, sgd(model), **options).step(**given)
    pair = Pair(model, parallel="data")
    pair.train([batch])
    with pytest.raises(oarlock.Error, match="7"):
        pair.trainer.step(**batch | {"y": torch.full((5,), 7)})


def test_ranks_take_the_weights_of_rank_0(job: Job) -> None:
    pair, batch = Pair(Classifier(), parallel="fsdp"), points()
    with torch.no_grad():
        pair.model.up.weight += job.rank
    pair.train([batch])
    state = pair.trainer.state_dict()
    if job.rank == 0:
        pair.model.load_state_dict(state)
    pair.train([batch])


def test_ranks_that_differ_get_an_error(several: Job) -> None:
    pair, batch, is_last = (
        Pair(Classifier(), parallel="data"),
        points(),
        several.rank == several.size - 1,
    )
    other = batch["x"].clone()
    other[0, 0] += 1e-6
    for change, cause in [({"x": other}, "`x`"), (points(4), "`y`"), ({"weight": 2}, "`weight`")]:
        with pytest.raises(oarlock.Error, match=f"ranks disagree.*{cause}"):
            pair.trainer.step(**batch | (change if is_last else {}))
    pair.model.scale += is_last
    with pytest.raises(oarlock.Error, match="ranks disagree on the graph"):
        pair.trainer.step(**batch)
    pair.model.scale = 1.0
    pair.train([batch])


@pytest.mark.parametrize("counts", [[2, 2, 2], [1, 0, 4]])
def test_each_rank_may_bring_its_own_rows(job: Job, counts: list[int]) -> None:
    pair, counts = Pair(Classifier(), local_rows=True), counts[: job.size]
    for batch in [points(sum(counts)) for _ in range(2)]:
        own = {name: it.split(counts)[job.rank] for name, it in batch.items()}
        assert_close(
            pair.trainer.step(**own), torch_step(pair.reference, pair.optimizers[1], batch)
        )


def test_a_run_resumes_with_its_state_and_its_dropout(folder: Path) -> None:
    batches = [points() for _ in range(4)]

    def run(seed: int, steps: int, **options: Any) -> list[float]:
        torch.manual_seed(seed)
        model = Classifier(norm=lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.Dropout()))
        trainer = oarlock.Trainer(model, adamw(model), **options)
        return [trainer.step(**it) for it in batches[trainer.steps_done : steps]]

    first = run(0, 2, parallel="data", checkpoint_dir=folder)
    second = run(1, 4, parallel="fsdp", checkpoint_dir=folder)
    assert_close(first + second, run(0, 4, parallel="data"))
    with pytest.raises(oarlock.Error, match="another module"):
        Pair(Classifier(9), checkpoint_dir=folder)


class Keeping(Classifier):
    """Keeps a constant, a cache, and its last input, which it may add to the next."""

    def __init__(self, carries: bool) -> None:
        super().__init__()
        self.offset, self.table, self.last, self.carries = torch.rand(6), None, None, carries

    def forward(self, x: Tensor, y: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
        if self.table is None:
            self.table = torch.arange(6.0).cos()
        if self.carries and self.last is not None:
            x = x + self.last
        self.last = x.detach()
        return super().forward(x * self.table + self.offset, y)


def test_state_in_a_plain_attribute_is_refused_and_a_cache_is_not() -> None:
    Pair(Keeping(carries=False), parallel="data").train([points(), points()])
    with pytest.raises(oarlock.Error, match="attribute `last`"):
        Pair(Keeping(carries=True), parallel="data").train([points()])


def test_a_change_deep_in_a_long_container_is_seen() -> None:
    class Scheduled(Classifier):
        def forward(self, x: Tensor, y: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
            return super().forward(x, y, self.plan["a"][0]["b"][0]["weights"][99])

    model = Scheduled()
    model.plan = {"a": [{"b": [{"weights": [1.0] * 100}]}]}
    pair = Pair(model, parallel="data")
    pair.train([points(), points()])
    for model in pair.models:
        model.plan["a"][0]["b"][0]["weights"][99] = 0.5
    pair.train([points()])
    assert pair.captures == 2
