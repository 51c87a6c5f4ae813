"""The messages between the master and its participants, generated from federation.proto."""

from zo_fed.protocol.federation_pb2 import (
    Down,
    Entries,
    Entry,
    Goodbye,
    Hello,
    Instruction,
    Measurement,
    Ready,
    Reply,
    Score,
    Step,
    Up,
    Welcome,
)

__all__ = [
    "Down",
    "Entries",
    "Entry",
    "Goodbye",
    "Hello",
    "Instruction",
    "Measurement",
    "Ready",
    "Reply",
    "Score",
    "Step",
    "Up",
    "Welcome",
]
