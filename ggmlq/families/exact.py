"""Functions whose last bit varies between C libraries, computed the same way everywhere."""

from decimal import Context, Decimal


def _context() -> Context:
    return Context(prec=30, traps=[])


def exp(x: float) -> float:
    return float(_context().exp(Decimal.from_float(x)))


def log(x: float) -> float:
    return float(_context().ln(Decimal.from_float(x)))


def power(base: float, exponent: float) -> float:
    return float(_context().power(Decimal.from_float(base), Decimal.from_float(exponent)))
