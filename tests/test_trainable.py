import pytest

from tests.models import tiny_model
from zo_fed.errors import InputError
from zo_fed.models.trainable import matching


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("layers.1.fc1", {"layers.1.fc1.weight", "layers.1.fc1.bias"}),
        ("layers.1[01].fc?, !bias, !fc2", {"layers.10.fc1.weight", "layers.11.fc1.weight"}),
        ("lm_head", {"embed_tokens.weight"}),
        ("!layers,!embed_*", {"final_layer_norm.weight", "final_layer_norm.bias"}),
    ],
)
def test_trainable_patterns_choose_tensors(patterns, expected):
    chosen = matching(tiny_model(num_hidden_layers=12), patterns)
    assert {name.removeprefix("model.decoder.") for name in chosen} == expected


@pytest.mark.parametrize(
    ("patterns", "message"), [("fc3", "matches no tensor"), ("fc1,!fc1", "nothing to train")]
)
def test_patterns_that_choose_nothing_are_refused(patterns, message):
    with pytest.raises(InputError, match=message):
        matching(tiny_model(), patterns)
