"""A run's metrics as a TensorBoard event file, written without torch or TensorFlow."""

import time
from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from typing import Any

from zo_fed.report.records import scalars_of


def records(lines: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    """A whole file."""
    yield _event(file_version="brain.Event:2")
    yield from map(record, lines)


def record(line: Mapping[str, Any]) -> bytes:
    """A line of metrics.jsonl, with a scalar for each of its numbers."""
    scalars = [
        {"tag": name, "simple_value": value}
        for name, value in scalars_of(line).items()
        if not name.endswith("/round")
    ]
    return _event(step=line["round"], summary={"value": scalars})


def _event(**fields: object) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), **fields)
    RecordWriter(framed := BytesIO()).write(event.SerializeToString())
    return framed.getvalue()
