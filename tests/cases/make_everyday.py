"""Write everyday.jsonl: PyTorch's clamping, sorting, scatters and the like."""

import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, tensor

INF, NAN = math.inf, math.nan
DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i64": torch.int64,
    "i32": torch.int32,
    "bool": torch.bool,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Two roundings for 16 bits, and some ten for the others.
TOLERANCES = {"f64": 1e-14, "f32": 1e-6, "bf16": 2**-7, "f16": 2**-10}


def clamp(x: Tensor, *bounds: Tensor, **numbers: float) -> Tensor:
    return x.clamp(*bounds, **{name: float(number) for name, number in numbers.items()})


OPS: dict[str, Callable[..., Any]] = {
    "erf": torch.erf,
    "gelu_exact": F.gelu,
    "log1p": torch.log1p,
    "softplus": F.softplus,
    "floor": torch.floor,
    "clamp": clamp,
    "tril": torch.tril,
    "triu": torch.triu,
    "var": lambda x, axes, **options: x.var(axes, **options),
    "std": lambda x, axes, **options: x.std(axes, **options),
    "sort": lambda x, axis, descending: x.sort(
        dim=axis, descending=descending, stable=True
    ),
    "scatter_add": lambda x, indices, values, axis: x.scatter_add(
        axis, indices, values
    ),
    "index_add": lambda x, indices, values, axis: x.index_add(axis, indices, values),
    "one_hot": lambda x, classes: F.one_hot(x, classes),
    "pad": lambda x, axis, before, after, value: F.pad(
        x, (before, after), value=float(value)
    ),
}
cases: list[dict[str, Any]] = []


def literal(x: Tensor) -> dict[str, Any]:
    numbers = (x if x.is_floating_point() else x.long()).flatten().tolist()
    data = [number if math.isfinite(number) else str(number) for number in numbers]
    return {"dtype": NAMES[x.dtype], "shape": list(x.shape), "data": data}


def add(
    op: str,
    label: str,
    *operands: Tensor,
    exact: bool = False,
    gradients: bool = True,
    **attributes: Any,
) -> None:
    """A case of one op, and of the gradients of a weighted sum of its first result.

    An exact case allows no rounding, and compares the signs of zeros.
    """
    inputs = {f"x{index}": x.clone() for index, x in enumerate(operands)}
    floats = [name for name, x in inputs.items() if x.is_floating_point() and gradients]
    for name in floats:
        inputs[name].requires_grad_()
    dtype = NAMES[operands[0].dtype]
    outputs = ["y", "indices"] if op == "sort" else ["y"]
    program = [{"op": op, "in": list(inputs), "out": outputs, **attributes}]
    case: dict[str, Any] = {"name": f"{op}/{label}-{dtype}", "program": program}
    try:
        results = OPS[op](*inputs.values(), **attributes)
    except (IndexError, RuntimeError) as error:
        case["error"] = str(error).splitlines()[0]
    else:
        expected = dict(
            zip(outputs, results if op == "sort" else [results], strict=True)
        )
        if floats:
            y = expected["y"]
            weights = tensor([1, -2, 0.5, 3, -1])[torch.arange(y.numel()) % 5]
            inputs["w"] = weights.reshape(y.shape).to(y.dtype)
            slopes = torch.autograd.grad(
                y, [inputs[name] for name in floats], inputs["w"]
            )
            names = [f"d{name}" for name in floats]
            expected.update(zip(names, slopes, strict=True))
            program += [
                {"op": "mul", "in": ["y", "w"], "out": ["weighted"]},
                {"op": "sum", "in": ["weighted"], "out": ["total"]},
                {"op": "grad", "in": ["total", *floats], "out": names},
            ]
        case["expect"] = {name: literal(x) for name, x in expected.items()}
        case |= {"signed_zeros": True} if exact else {"tolerance": TOLERANCES[dtype]}
    cases.append(case | {"inputs": {name: literal(x) for name, x in inputs.items()}})


def drawn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Multiples of a quarter, which tie often and add up exactly in every dtype."""
    return (torch.randint(-8, 9, shape) / 4).to(dtype)


def elementwise() -> None:
    numbers = [
        -INF,
        -3e4,
        -21,
        -5,
        -1.5,
        -1,
        -0.75,
        -0.0,
        0,
        2**-14,
        0.5,
        1,
        2.5,
        20,
        21,
        INF,
        NAN,
    ]
    for name in TOLERANCES:
        x = tensor(numbers, dtype=DTYPES[name])
        for op in ["erf", "gelu_exact", "log1p", "softplus"]:
            add(op, "range", x)
        add("floor", "range", x, exact=True)
    add("floor", "integers", tensor([-3, 0, 2**62 + 1]), exact=True)


def clamps() -> None:
    x = tensor([-INF, -2, -1, -0.0, 0, 0.5, 1, 2, INF, NAN])
    for low, high in [(-1, 1), (0, 1), (1, 1), (1, -1), ("-inf", "inf"), ("nan", 1)]:
        add("clamp", f"{low}-to-{high}", x, exact=True, min=low, max=high)
    add("clamp", "from-0", x, exact=True, min=0)
    add("clamp", "up-to-0", x, exact=True, max=0)
    add(
        "clamp",
        "rounded",
        tensor([0, 0.1, 0.2, 0.3]).bfloat16(),
        exact=True,
        min=0.1,
        max=0.3,
    )
    low, high = tensor([[-1, 1, 1, NAN, -1], [1, 1, -1, 1, NAN]]).unsqueeze(2)
    add("clamp", "tensors", x, low, high)
    add(
        "clamp",
        "integers",
        *map(tensor, [[-5, 0, 2**62 + 1], -1, 2**62 + 3]),
        exact=True,
    )


def triangles() -> None:
    x = tensor([[1, NAN, -0.0, INF], [-INF, -0.0, 2, -3], [NAN, -4, 0, 5]])
    for op in ["tril", "triu"]:
        for diagonal in [0, -1, 2, 2**62]:
            add(op, f"diagonal-{diagonal}", x, exact=True, diagonal=diagonal)
        add(op, "batch", drawn(2, 3, 1, dtype=torch.bfloat16), exact=True, diagonal=-1)
        add(op, "mask", torch.ones(3, 3, dtype=torch.bool), exact=True, diagonal=0)
        add(op, "empty", drawn(2, 0, 3), exact=True, diagonal=0)


def spreads() -> None:
    rows = tensor([[2, 2, 2], [1, INF, 2], [NAN, 0, 1], [1, -2, 4]])
    for op in ["var", "std"]:
        for name in TOLERANCES:
            x = drawn(3, 2, 3, dtype=DTYPES[name])
            add(op, "two-axes", x, axes=[0, -1], correction=1, keepdim=name == "f32")
        add(op, "rows", rows, axes=[1], correction=0)
        add(op, "one-element", drawn(2, 1), axes=[1], correction=1)
        add(
            op,
            "no-freedom",
            tensor([[1.0, 2], [3, 3]]),
            axes=[1],
            correction=3,
            gradients=False,
        )
        add(op, "empty-axis", drawn(2, 0), axes=[1], correction=1)
        add(op, "no-rows", drawn(0, 3), axes=[1], correction=1)
        # PyTorch's gradient subtracts a rounded mean, so only an exact mean tests ours.
        add(op, "offset", 1e6 + tensor([0.5, -2, 1, 4.5]), axes=[0], correction=1)
        far = 1e7 + tensor([[0, 1, 1], [3, -2, 0]])
        add(op, "rounded-mean", far, axes=[1], correction=1, gradients=False)
    add(
        "var",
        "large-squares",
        tensor([300, -300] + [0] * 5).half(),
        axes=[0],
        correction=1,
    )
    add("std", "large-squares", tensor([3e30, -3e30, 0]), axes=[0], correction=1)


def sorts() -> None:
    x = tensor([NAN, 0, 1, -0.0, INF, 1, -INF, NAN, 0, -2, 1])
    for descending in [False, True]:
        options = {"exact": True, "descending": descending}
        order = "descending" if descending else "ascending"
        for dtype in [torch.float64, torch.float32, torch.bfloat16]:
            add("sort", f"{order}-extremes", x.to(dtype), axis=0, **options)
        add(
            "sort",
            f"{order}-middle",
            drawn(2, 5, 2, dtype=torch.float16),
            axis=1,
            **options,
        )
        add(
            "sort",
            order,
            tensor([3, -(2**63), 2**63 - 1, 3, 2**63 - 2]),
            axis=0,
            **options,
        )
        add("sort", order, drawn(2, 4) > 0, axis=-1, **options)
        add("sort", f"{order}-empty", drawn(3, 0), axis=int(descending), **options)


def scatters() -> None:
    indices = tensor([[0, 2], [2, 2], [0, 1], [2, 2], [0, 0]])
    for dtype in [torch.float32, torch.bfloat16, torch.int32]:
        x, values = drawn(3, 2, dtype=dtype), drawn(5, 2, dtype=dtype)
        add("scatter_add", "repeats", x, indices, values, exact=True, axis=0)
        add("index_add", "repeats", x.T, indices[:, 1], values.T, exact=True, axis=-1)
    x, values = tensor([-0.0, -0.0, -0.0, 1, INF, 2]), tensor([-0.0, 0, INF, -INF, NAN])
    add(
        "scatter_add",
        "extremes",
        x,
        tensor([0, 1, 3, 4, 5]),
        values,
        exact=True,
        axis=0,
    )
    add(
        "scatter_add",
        "no-values",
        drawn(3, 2),
        indices[:0],
        drawn(0, 2),
        exact=True,
        axis=0,
    )
    for bad in [-1, 3]:
        add("scatter_add", f"index-{bad}", drawn(3), tensor([0, bad]), drawn(2), axis=0)
        add("one_hot", f"index-{bad}", tensor([0, bad]), classes=3)
    add("one_hot", "matrix", indices, exact=True, classes=4)
    add("one_hot", "scalar", tensor(0), exact=True, classes=1)
    add("one_hot", "empty", indices[:0], exact=True, classes=3)


def fills() -> None:
    # PyTorch refuses a value that overflows, where ours is an infinity.
    for value in [65504, "-inf"]:
        x = drawn(2, dtype=torch.float16)
        add(
            "pad",
            f"with-{value}",
            x,
            exact=True,
            axis=0,
            before=1,
            after=0,
            value=value,
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*degrees of freedom")
    torch.manual_seed(0)
    # oneDNN's GELU gives NaN for infinity, unlike PyTorch's own kernels.
    torch.backends.mkldnn.enabled = False
    for family in [elementwise, clamps, triangles, spreads, sorts, scatters, fills]:
        family()
    lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in cases]
    Path(__file__).with_name("everyday.jsonl").write_text("".join(lines))
