"""Pins: digests of what a run depends on, by name, and what to say when one differs."""

from collections.abc import Mapping

from zo_fed.errors import printable

Pins = Mapping[str, str]
TRAINING_DATA, VALIDATION_DATA = "training data", "validation data"
TEST_DATA, SET_ASIDE = "test data", "examples set aside"


def changed_data(which: str) -> str:
    return (
        f"{which} differ from the run's. To go on from this run's result with other data, "
        "start a new run with its folder as --large-model"
    )


def difference(run: Pins, own: Pins) -> str | None:
    """In words, the first of the pins that both have and that differ."""
    for name in sorted(run.keys() & own.keys(), key=lambda name: (name != "weights", name)):
        if own[name] != run[name]:
            return printable(_in_words(name, own[name], run[name]))
    return None


def _in_words(name: str, own: str, stored: str) -> str:
    if name == "weights":
        return (
            "--large-model: the base weights or tokenizer of the model differ from the run's "
            f"(fingerprint {own}, not {stored})"
        )
    if name.startswith("config."):
        setting = name.removeprefix("config.")
        return f"--large-model: the model's {setting} is {own} here, but {stored} in the run"
    if name == TRAINING_DATA:
        own_data = "Clients with data of their own need a run with --data-mode=own"
        return f"{changed_data('the training data')}. {own_data}"
    if name == VALIDATION_DATA:
        other = "`zo-fed score --data-dir` scores it on any"
        return f"{changed_data('the validation data')}; {other}"
    if name == TEST_DATA:
        return changed_data("the test data")
    if name == SET_ASIDE:
        return (
            "the clients and the evaluator must set the same training examples aside, for "
            "validation or as demonstrations; give each the run's own train and test files"
        )
    if " of --" in name:
        return f"the {name} differs from the run's; restore it, or start a new run"
    return f"the model's {name.replace('_', ' ')} differs from the run's"
