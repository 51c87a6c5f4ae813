"""The messages between the master and its participants, generated from federation.proto."""

from zo_fed.protocol.federation_pb2 import (
    Down,
    Entry,
    Goodbye,
    Hello,
    Instruction,
    Measurement,
    Ready,
    Reply,
    RunStatus,
    Score,
    Share,
    StatusRequest,
    Step,
    Up,
    Welcome,
)

# Scalars in a reply's sketch.
SKETCH_SIZE = 5

__all__ = [
    "SKETCH_SIZE",
    "Down",
    "Entry",
    "Goodbye",
    "Hello",
    "Instruction",
    "Measurement",
    "Ready",
    "Reply",
    "RunStatus",
    "Score",
    "Share",
    "StatusRequest",
    "Step",
    "Up",
    "Welcome",
]
