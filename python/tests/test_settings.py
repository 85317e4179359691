"""A change to a Python value that a graph has baked in makes the trainer capture again."""

import enum
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import oarlock

# How to read a number that is 1, and how to make it 2.
Case = tuple[Callable[[], Any], Callable[[], Any]]


def deep_in_a_long_container() -> Case:
    plan = {"a": [{"b": [{"weights": [1.0] * 100}]}]}
    weights = plan["a"][0]["b"][0]["weights"]
    return lambda: plan["a"][0]["b"][0]["weights"][99], lambda: weights.__setitem__(99, 2.0)


def past_the_limit_on_recursion() -> Case:
    last = [1.0]
    chain: Any = last
    for _ in range(5000):
        chain = [chain]

    def read() -> Any:
        link = chain
        while isinstance(link, list):
            link = link[0]
        return link

    return read, lambda: last.__setitem__(0, 2.0)


def key_of_a_dictionary() -> Case:
    weights = {"early": 2.0}
    return lambda: weights.get("late", 1.0), lambda: weights.update(late=weights.pop("early"))


def name_of_an_attribute() -> Case:
    options = types.SimpleNamespace(early=2.0)
    rename = vars(options).update
    return lambda: getattr(options, "late", 1.0), lambda: rename(late=vars(options).pop("early"))


def slot() -> Case:
    @dataclass(slots=True)
    class Options:
        weight: float = 1.0

    options = Options()
    return lambda: options.weight, lambda: setattr(options, "weight", 2.0)


def attribute_of_a_dictionary() -> Case:
    class Options(dict):
        __getattr__ = dict.__getitem__

    options: Any = Options(scale=1.0)
    options.weight = 1.0
    return lambda: options.scale * options.weight, lambda: setattr(options, "weight", 2.0)


def attribute_of_a_class() -> Case:
    class Options:
        weight = 1.0

    return lambda: Options.weight, lambda: setattr(Options, "weight", 2.0)


def attribute_of_a_base_class() -> Case:
    class Base(nn.Module):
        weight = 1.0

    module = type("Derived", (Base,), {})()
    return lambda: module.weight, lambda: setattr(Base, "weight", 2.0)


def variable_of_a_python_module() -> Case:
    options: Any = types.ModuleType("options")
    options.weight = 1.0
    return lambda: options.weight, lambda: setattr(options, "weight", 2.0)


def variable_behind_methods_and_properties() -> Case:
    weights = [1.0]

    class Options:
        @staticmethod
        def first() -> float:
            return weights[0]

        @classmethod
        def second(cls) -> float:
            return cls.first()

        @property
        def third(self) -> float:
            return self.second()

        def __call__(self) -> float:
            return self.third

    return Options(), lambda: weights.__setitem__(0, 2.0)


def middle_of_a_long_array() -> Case:
    weights = np.ones(5000)
    return lambda: float(weights[2500]), lambda: weights.__setitem__(2500, 2.0)


def replaced(before: Any, after: Any, read: Callable[[Any], Any]) -> Callable[[], Case]:
    def case() -> Case:
        held = [before]
        return lambda: read(held[0]), lambda: held.__setitem__(0, after)

    return case


class Weight(enum.Enum):
    ONE, TWO = 1, 2


class One:
    def __call__(self) -> float:
        return 1.0


class Two:
    def __call__(self) -> float:
        return 2.0


CASES = {
    it.__name__: it
    for it in [
        deep_in_a_long_container,
        past_the_limit_on_recursion,
        key_of_a_dictionary,
        name_of_an_attribute,
        slot,
        attribute_of_a_dictionary,
        attribute_of_a_class,
        attribute_of_a_base_class,
        variable_of_a_python_module,
        variable_behind_methods_and_properties,
        middle_of_a_long_array,
    ]
} | {
    "range": replaced(range(1), range(2), len),
    "slice": replaced(slice(1), slice(2), lambda it: it.stop),
    "bytes": replaced(b"a", b"ab", len),
    "complex": replaced(1j, 2j, abs),
    "enum": replaced(Weight.ONE, Weight.TWO, lambda it: it.value),
    "class_of_an_object": replaced(One(), Two(), lambda it: it()),
    "type_of_a_number": replaced(1, True, lambda it: 1 + isinstance(it, bool)),
}


def trainer_of(read: Callable[[], Any]) -> oarlock.Trainer:
    """Its loss is the number that `read` gives."""

    def loss(module: nn.Module, x: Tensor) -> Tensor:
        return module(x).sum() * read()

    module = nn.Linear(1, 1, bias=False)
    nn.init.ones_(module.weight)
    optimizer = torch.optim.SGD(module.parameters(), lr=0)
    return oarlock.Trainer(module, optimizer, loss=loss, parallel="data")


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_seen(name: str) -> None:
    read, change = CASES[name]()
    trainer, x = trainer_of(read), torch.ones(1, 1)
    assert [trainer.step(x), trainer.step(x)] == [1, 1]
    change()
    assert [trainer.step(x), trainer.step(x)] == [2, 2]
    assert trainer._programs.captures == 2


def test_what_no_code_names_in_a_class_or_a_python_module_may_change_freely() -> None:
    class Options:
        weight, count = 1.0, 0

    options: Any = types.ModuleType("options")
    options.weight = 1.0
    trainer = trainer_of(lambda: Options.weight * options.weight)
    for count in range(3):
        Options.count = options.count = count
        trainer.step(torch.ones(1, 1))
    assert trainer._programs.captures == 1
