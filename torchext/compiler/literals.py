"""Floating-point literals in LLVM IR, respelt bit for bit in the forms that every LLVM reads.

Newer LLVMs write `f0x3727C5AC`, `-inf`, `+qnan`, `+nan(0x3F)`, and decimals that are not exact in their
type. Older ones read hexadecimal forms that depend on the type: `0xH` for half, `0xR` for bfloat, and for
both float and double the 64 bits of the double that has the same value.
"""

import re
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    fraction_bits: int

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def infinity(self) -> int:
        return ((1 << self.exponent_bits) - 1) << self.fraction_bits

    @property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.fraction_bits)


FORMATS = {"half": Format(5, 10), "bfloat": Format(8, 7), "float": Format(8, 23), "double": Format(11, 52)}

NEW_LITERAL = (
    r"f0x[0-9A-Fa-f]+"
    r"|[-+](?:inf|qnan|s?nan\(0x[0-9A-Fa-f]+\))"
    r"|[-+]?0x[0-9A-Fa-f]+\.[0-9A-Fa-f]*[pP][-+]?\d+"
    r"|[-+]?\d+\.\d*(?:[eE][-+]?\d+)?"
)


def respell_literal(literal: str, type_name: str) -> str:
    bits = literal_bits(literal, FORMATS[type_name])
    if type_name == "half":
        return f"0xH{bits:04X}"
    if type_name == "bfloat":
        return f"0xR{bits:04X}"
    return f"0x{bits if type_name == 'double' else _widen(bits):016X}"


def literal_bits(literal: str, form: Format) -> int:
    if literal.startswith("f0x"):
        if 4 * len(literal[3:]) != form.sign.bit_length():
            raise ValueError(f"{literal} does not have {form.sign.bit_length()} bits")
        return int(literal[3:], 16)
    sign, body = form.sign if literal.startswith("-") else 0, literal.lstrip("+-")
    quiet = 1 << (form.fraction_bits - 1)
    if body == "inf":
        return sign | form.infinity
    if nan := re.fullmatch(r"qnan|(s?)nan\((0x\w+)\)", body):
        payload, signalling = int(nan[2] or "0", 16), bool(nan[1])
        if payload >= quiet or (signalling and not payload):
            raise ValueError(f"{literal} has no such payload in its type")
        return sign | form.infinity | payload | (0 if signalling else quiet)
    if hexadecimal := re.fullmatch(r"0x(\w+)\.(\w*)[pP]([-+]?\d+)", body):
        whole, fraction, exponent = hexadecimal.groups()
        return sign | _round(
            int(whole + fraction, 16) * Fraction(2) ** (int(exponent) - 4 * len(fraction)), form
        )
    return sign | _round(Fraction(body), form)


def _round(value: Fraction, form: Format) -> int:
    """To nearest, ties to even, in one step: going through a double would round twice."""
    if not value:
        return 0
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent = max(exponent - (value < Fraction(2) ** exponent), 1 - form.bias)
    significand = round(value / Fraction(2) ** (exponent - form.fraction_bits))
    # The hidden bit adds one to the exponent field, so subnormals and a carry need no special case.
    return min(((exponent + form.bias - 1) << form.fraction_bits) + significand, form.infinity)


def _widen(bits: int) -> int:
    """A float's bits as a double's. Hardware would make a signalling NaN quiet."""
    single, double = FORMATS["float"], FORMATS["double"]
    sign, magnitude = double.sign if bits & single.sign else 0, bits & (single.sign - 1)
    exponent, fraction = divmod(magnitude, 1 << single.fraction_bits)
    if magnitude >= single.infinity:
        return sign | double.infinity | fraction << (double.fraction_bits - single.fraction_bits)
    significand = fraction | (1 << single.fraction_bits if exponent else 0)
    scale = Fraction(2) ** (max(exponent, 1) - single.bias - single.fraction_bits)
    return sign | _round(significand * scale, double)
