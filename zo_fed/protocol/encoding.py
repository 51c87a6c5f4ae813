"""Between the arrays, terms and plans that methods work with, and the messages that carry them."""

from dataclasses import asdict

import numpy as np

from zo_fed.methods.method import Plan
from zo_fed.protocol import Entry, Instruction, Row
from zo_fed.stages import compression
from zo_fed.stages.options import CompressionOptions
from zo_fed.zo.terms import Array, Directions, Family, Grid, Rule, Terms


def encode_row(values: Array, options: CompressionOptions | None, *address: int | str) -> Row:
    """Compressed as the options say. The address seeds the rounding."""
    if options is None or not (bits := options.compression_bits) or not len(values):
        return Row(values=values.tolist())
    if options.compression == "sign":
        codes, scale = compression.signs(values, options.seed, "signs", *address)
    else:
        codes, scale = compression.quantize(values, bits, options.seed, "rounding", *address)
    return Row(codes=compression.pack(codes, bits), scale=scale, count=len(codes), bits=bits)


def decode_row(row: Row) -> Array:
    if not row.count:
        return np.array(row.values, np.float64)
    codes = compression.unpack(row.codes, row.count, row.bits)
    return compression.expand(codes, row.scale, row.bits)


def size_of(row: Row) -> int:
    """Its number of scalars, or -1 if it is malformed."""
    if not row.count:
        return len(row.values)
    whole = 1 <= row.bits <= 8 and len(row.codes) == -(-row.count * row.bits // 8)
    return row.count if whole and not row.values else -1


def is_finite(row: Row) -> bool:
    return bool(np.isfinite(sum(row.values) + row.scale))  # float32's cannot overflow a float64 sum


def encode_terms(terms: Terms, coefficients: Row) -> Entry.Terms:
    directions = terms.directions
    if isinstance(directions, Grid):
        columns, depth = directions.columns, directions.depth
        return Entry.Terms(
            coefficients=coefficients, address=directions.address, columns=columns, depth=depth
        )
    in_order = np.array_equal(directions.indices, np.arange(len(directions)))
    return Entry.Terms(
        coefficients=coefficients,
        address=directions.address,
        indices=[] if in_order else directions.indices.tolist(),
        right_address=directions.right_address,
        tensor=directions.tensor,
    )


def decode_terms(terms: Entry.Terms) -> Terms:
    coefficients = decode_row(terms.coefficients)
    if terms.columns:
        rows = len(coefficients) // terms.columns
        return Terms(Grid(terms.address, rows, terms.columns, terms.depth), coefficients)
    directions = Directions(
        terms.address,
        list(terms.indices) or len(coefficients),
        right_address=terms.right_address,
        tensor=terms.tensor if terms.HasField("tensor") else None,
    )
    return Terms(directions, coefficients)


def new_entry(round: int, lr: float, family: Family, rule: Rule) -> Entry:
    """Without steps yet."""
    parts = Entry.Family(**asdict(family)), Entry.Rule(**asdict(rule))
    return Entry(round=round, lr=lr, family=parts[0], rule=parts[1])


def family_of(entry: Entry) -> Family:
    own = entry.family
    return Family(own.perturbation, own.rank, own.tensors, own.scaling, own.level)


def rule_of(entry: Entry) -> Rule:
    return Rule(**{field.name: value for field, value in entry.rule.ListFields()})


def instruction_for(plan: Plan) -> Instruction:
    message = np.ravel(plan.message).tolist()
    return Instruction(
        kind=Instruction.MEASURE,
        base_round=plan.round - 1,
        lr=plan.lr,
        phase=plan.phase,
        message=message,
    )


def plan_of(asked: Instruction) -> Plan:
    return Plan(asked.base_round + 1, asked.lr, asked.phase, np.array(asked.message, np.float64))
