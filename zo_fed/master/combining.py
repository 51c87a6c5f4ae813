"""From a round's answers to its entry, through the method."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zo_fed.config.spec import Spec
from zo_fed.errors import InputError, RunError
from zo_fed.master.collector import Answer
from zo_fed.methods.method import Method, Plan, State
from zo_fed.protocol import Entry
from zo_fed.protocol.encoding import decode_row, encode_row, encode_terms, new_entry, plan_of
from zo_fed.protocol.instructions import is_well_formed
from zo_fed.stages.aggregation import Reports
from zo_fed.zo.terms import MOST_TERMS, Array, Terms

# A message holds 2 MiB, which may also have to hold a page of other entries and a plan.
_MOST_ENTRY_BYTES = 3 * 2**19


def combine(
    spec: Spec, method: Method, plan: Plan, answers: Sequence[Answer], weights: Array, state: State
) -> Entry | Plan:
    """The round's entry, or its next phase. A late answer keeps its own round's plan."""
    entry = new_entry(plan.round, plan.lr, method.family(), method.rule())
    # Rounding a total would disturb what every earlier round has learned.
    compression = None if entry.rule.name == "total" else spec
    asked_in = np.array([answer.asked.base_round + 1 for answer in answers])
    for round in np.unique(asked_in).tolist():
        group = [answer for answer, own in zip(answers, asked_in, strict=True) if own == round]
        reports = Reports(
            [answer.measurement.client_id for answer in group],
            [[decode_row(row) for row in answer.measurement.rows] for answer in group],
            weights[asked_in == round],
            plan.round,
            spec,
            votes=spec.compression == "sign",
        )
        outcome = method.combine(reports, plan_of(group[0].asked), state)
        if reports.bypassed:
            raise InputError(
                f"--method={spec.method} does not call reports.aggregate(), which secure "
                "aggregation, robust aggregation, attacks and votes all need"
            )
        if isinstance(outcome, Plan) or entry.rule.name == "total":
            if spec.aggregation_mode == "async":
                raise InputError(f"--method={spec.method} cannot take late replies")
            if isinstance(outcome, Plan):
                return replace(outcome, round=plan.round, phase=plan.phase + 1)
        share = reports.weights.sum() / weights.sum()
        for index, step in enumerate(outcome):
            if isinstance(step, Terms):
                raise InputError(
                    f"combine of --method={spec.method} should return a list of steps, each a "
                    "list of Terms, such as [[terms]]"
                )
            stored = entry.steps[index] if index < len(entry.steps) else entry.steps.add()
            for number, terms in enumerate(terms for terms in step if len(terms.directions)):
                address = f"entry/{plan.round}/{index}/{round}" + (f"/{number}" if number else "")
                row = encode_row(share * np.asarray(terms.coefficients), compression, address)
                stored.terms.append(encode_terms(terms, row))
    if not is_well_formed(entry) or entry.ByteSize() > _MOST_ENTRY_BYTES:
        raise RunError(
            f"--method={spec.method} gave an update for round {plan.round} that is not finite, or "
            f"has over {MOST_TERMS:,} terms or {_MOST_ENTRY_BYTES:,} bytes"
        )
    return entry
