"""Recognises small expressions that several rules look for, such as a scaling, a root or a Fourier transform."""

from collections.abc import Iterator

from fplint.lint.query.graph import is_hyperparameter
from fplint.lint.query.program import Program
from fplint.lint.symbolic.values import Ref, Value, callee_of


def is_factor(value: Value) -> bool:
    """Returns whether it is a number or a setting, or arithmetic on those alone."""
    if value.op in ("add", "sub", "mul", "div", "pow", "sqrt") and value.library != "torch" and not value.is_scalar:
        return all(is_hyperparameter(arg) or arg.op == "index" for arg in value.args)
    return is_hyperparameter(value)


def scaled(value: Value) -> tuple[Value, Value] | None:
    """Returns the `x` and the `c` of `x * c`, `c * x` or `x / c`, where `c` is a number or a setting."""
    if value.op not in ("mul", "div") or len(value.args) != 2:
        return None
    left, right = value.args
    if is_factor(right) and not left.is_scalar:
        return left, right
    return (right, left) if value.op == "mul" and is_factor(left) else None


def is_clamped_at_zero(value: Value) -> bool:
    floor = value.argument(1, "min") if value.op == "clamp" else None
    return floor is not None and floor.number == 0


def square_roots(program: Program, *, inverse: bool = False) -> Iterator[Value]:
    """Yields each `sqrt(x)` and `x ** 0.5`. With `inverse`, it yields `rsqrt(x)` and `x ** -0.5` too."""
    names, exponents = (("sqrt", "rsqrt"), (0.5, -0.5)) if inverse else (("sqrt",), (0.5,))
    for root in program.find("pow", *names):
        if root.library != "numpy" and (root.op != "pow" or root.args[-1].number in exponents):
            yield root


def library_function(value: Value) -> str:
    """Returns the dotted name of the function that made this value, if it is imported and has no stub."""
    callee = callee_of(value)
    return callee.name if isinstance(callee, Ref) else ""


def is_fourier_transform(value: Value) -> bool:
    return (value.op == "fft" and value.library == "torch") or library_function(value) == "torch.stft"
