"""Whatever we parse ourselves gives a result or a message, however it is damaged."""

import json
import tempfile
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from tests.test_formats import SAVERS, TASK, read
from tests.test_master import mutations
from zo_fed.config.local import Local
from zo_fed.config.sources import read_options
from zo_fed.errors import InputError, RunError, printable
from zo_fed.participant.secure_client import SecureClients
from zo_fed.protocol import Instruction, Measurement, Row, sums
from zo_fed.rpc.credentials import find_credentials
from zo_fed.stages import label_union
from zo_fed.tasks import templates
from zo_fed.tasks.custom import task_of

PIECES = st.sampled_from(
    [*'{}=,"!:.[]\\ \n\r\t\0²é1-', "text", "mask", "auto", "1.0", "e+09", "nan"]
)
TEXTS = st.lists(PIECES | st.characters(), max_size=12).map("".join)
KEYS = st.sampled_from(
    [
        "messages",
        "conversations",
        "prompt",
        "completion",
        "role",
        "content",
        "from",
        "value",
        "type",
        "text",
        "label",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["user", "assistant", "text", "", 1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@given(st.sampled_from(["prompt", "answers", "labels", "class_weights", "column_names"]), TEXTS)
def test_any_text_as_an_option_gives_a_task_or_a_message(name, text):
    try:
        spec = read_options({"dataset": "custom", name: text})[0].resolve()
    except InputError as error:
        assert name.replace("_", "-") in str(error)
        return
    prompt = task_of(spec).prompt
    columns = templates.columns_of(prompt)
    assert columns
    assert "{x}" in templates.fill(prompt, dict.fromkeys(columns, "{x}"))[0]


@given(st.lists(TEXTS.map(printable), min_size=2))
def test_the_labels_that_a_run_finds_are_the_ones_that_it_stores(written):
    if len(labels := templates.distinct_labels(filter(str.strip, written))) > 1:
        assert templates.parse_labels(templates.join_labels(labels)) == labels


@cache
def saved(saver):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        SAVERS[saver]()
        file = min(Path().iterdir())
        return file.name.replace("-00000-of-00003", ""), file.read_bytes()


def check_reading(name, content, **options):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_bytes(content)
        try:
            assert read(file, **options)
        except InputError as error:
            assert folder in str(error)


@pytest.mark.filterwarnings("ignore::UserWarning:openpyxl")
@given(st.sampled_from(sorted(SAVERS)), st.data())
def test_a_damaged_file_gives_rows_or_a_message_that_names_it(saver, data):
    name, content = saved(saver)
    check_reading(name, data.draw(mutations(content)), **TASK)


@given(st.lists(JSON, max_size=3), st.sampled_from([{}, {"labels": "1,user"}]), st.booleans())
def test_any_json_gives_rows_or_a_message_that_names_it(records, options, as_lines):
    text = "\n".join(map(json.dumps, records)) if as_lines else json.dumps(records)
    check_reading("train.json", text.encode(), **options)


@given(st.lists(st.tuples(st.integers(0, 2**31), st.integers(-(2**63), 2**63 - 1)), min_size=1))
def test_a_damaged_table_of_labels_gives_no_false_label(changes):
    table = label_union.as_table(["yes", "no"])
    for index, value in changes:
        table[index % len(table)] = value
    found = sums.from_sum(Instruction.LABELS, np.append(table, 0), [], Measurement(), 3).labels
    assert {*found} <= {"yes", "no"}


@given(st.data())
def test_a_client_masks_for_a_sound_cohort_or_refuses(data):
    with tempfile.TemporaryDirectory() as folder:
        clients = SecureClients(find_credentials(Local(), ""), 1, range(3), Path(folder))
        asked = Instruction(kind=Instruction.MASK, client_ids=[0])
        asked.cohort.client_ids[:], asked.cohort.number = range(3), 1
        asked.cohort.keys.extend(client.signed_key for client in clients.by_id.values())
        part = data.draw(st.sampled_from([asked.cohort, *asked.cohort.keys]))
        sound = part.SerializeToString()
        with suppress(DecodeError, RunError):
            part.ParseFromString(data.draw(mutations(sound)))
            clients.by_id[0].withhold(Measurement(rows=[Row(values=[0])]), Instruction(), 1, b"", 3)
            [sent] = clients.mask(asked)
            assert list(asked.cohort.client_ids) == [0, 1, 2]
            assert np.frombuffer(sent.masked, "<u8").all()
