from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Up(_message.Message):
    __slots__ = ("hello", "ready", "reply")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    ready: Ready
    reply: Reply
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ...) -> None: ...

class Down(_message.Message):
    __slots__ = ("welcome", "instruction", "goodbye")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    instruction: Instruction
    goodbye: Goodbye
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., instruction: _Optional[_Union[Instruction, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("role", "options", "pinned_place", "former_place")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CLIENT: _ClassVar[Hello.Role]
        EVALUATOR: _ClassVar[Hello.Role]
    CLIENT: Hello.Role
    EVALUATOR: Hello.Role
    ROLE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PINNED_PLACE_FIELD_NUMBER: _ClassVar[int]
    FORMER_PLACE_FIELD_NUMBER: _ClassVar[int]
    role: Hello.Role
    options: str
    pinned_place: int
    former_place: int
    def __init__(self, role: _Optional[_Union[Hello.Role, str]] = ..., options: _Optional[str] = ..., pinned_place: _Optional[int] = ..., former_place: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("spec", "place", "run")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    spec: str
    place: int
    run: int
    def __init__(self, spec: _Optional[str] = ..., place: _Optional[int] = ..., run: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("fingerprint", "round", "checksum", "rebuilt", "shares", "labels", "data_digest")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    REBUILT_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DATA_DIGEST_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    round: int
    checksum: int
    rebuilt: bool
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    labels: _containers.RepeatedScalarFieldContainer[str]
    data_digest: int
    def __init__(self, fingerprint: _Optional[str] = ..., round: _Optional[int] = ..., checksum: _Optional[int] = ..., rebuilt: bool = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ..., labels: _Optional[_Iterable[str]] = ..., data_digest: _Optional[int] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("examples", "of_each_label")
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    OF_EACH_LABEL_FIELD_NUMBER: _ClassVar[int]
    examples: int
    of_each_label: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, examples: _Optional[int] = ..., of_each_label: _Optional[_Iterable[int]] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("round", "lr", "steps")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    round: int
    lr: float
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, round: _Optional[int] = ..., lr: _Optional[float] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("slopes", "codes", "scale", "count", "late", "round")
    SLOPES_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    slopes: _containers.RepeatedScalarFieldContainer[float]
    codes: bytes
    scale: float
    count: int
    late: _containers.RepeatedCompositeFieldContainer[Step]
    round: int
    def __init__(self, slopes: _Optional[_Iterable[float]] = ..., codes: _Optional[bytes] = ..., scale: _Optional[float] = ..., count: _Optional[int] = ..., late: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., round: _Optional[int] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("kind", "entries", "base_round", "places", "lr", "directions")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MEASURE: _ClassVar[Instruction.Kind]
        SCORE: _ClassVar[Instruction.Kind]
        CALIBRATE: _ClassVar[Instruction.Kind]
        FOLLOW: _ClassVar[Instruction.Kind]
        CATCH_UP: _ClassVar[Instruction.Kind]
    MEASURE: Instruction.Kind
    SCORE: Instruction.Kind
    CALIBRATE: Instruction.Kind
    FOLLOW: Instruction.Kind
    CATCH_UP: Instruction.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    BASE_ROUND_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    kind: Instruction.Kind
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    base_round: int
    places: _containers.RepeatedScalarFieldContainer[int]
    lr: float
    directions: int
    def __init__(self, kind: _Optional[_Union[Instruction.Kind, str]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., base_round: _Optional[int] = ..., places: _Optional[_Iterable[int]] = ..., lr: _Optional[float] = ..., directions: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("base_round", "measurements", "score", "sketch")
    BASE_ROUND_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    base_round: int
    measurements: _containers.RepeatedCompositeFieldContainer[Measurement]
    score: Score
    sketch: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, base_round: _Optional[int] = ..., measurements: _Optional[_Iterable[_Union[Measurement, _Mapping]]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., sketch: _Optional[_Iterable[float]] = ...) -> None: ...

class Measurement(_message.Message):
    __slots__ = ("steps", "loss", "forward_passes", "place", "cut", "weight_bytes")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_PASSES_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    loss: float
    forward_passes: float
    place: int
    cut: int
    weight_bytes: int
    def __init__(self, steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., loss: _Optional[float] = ..., forward_passes: _Optional[float] = ..., place: _Optional[int] = ..., cut: _Optional[int] = ..., weight_bytes: _Optional[int] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("loss", "metrics", "examples", "cut")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    LOSS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    loss: float
    metrics: _containers.ScalarMap[str, float]
    examples: int
    cut: int
    def __init__(self, loss: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., examples: _Optional[int] = ..., cut: _Optional[int] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("cause", "reason")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FINISHED: _ClassVar[Goodbye.Cause]
        REFUSED: _ClassVar[Goodbye.Cause]
        STOPPED: _ClassVar[Goodbye.Cause]
        LATER: _ClassVar[Goodbye.Cause]
        OCCUPIED: _ClassVar[Goodbye.Cause]
        REBUILD: _ClassVar[Goodbye.Cause]
    FINISHED: Goodbye.Cause
    REFUSED: Goodbye.Cause
    STOPPED: Goodbye.Cause
    LATER: Goodbye.Cause
    OCCUPIED: Goodbye.Cause
    REBUILD: Goodbye.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    cause: Goodbye.Cause
    reason: str
    def __init__(self, cause: _Optional[_Union[Goodbye.Cause, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("round", "iterations", "clients", "evaluated", "seconds_a_round", "loss", "waiting", "seats")
    class Seat(_message.Message):
        __slots__ = ("place", "state", "round")
        PLACE_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        ROUND_FIELD_NUMBER: _ClassVar[int]
        place: int
        state: str
        round: int
        def __init__(self, place: _Optional[int] = ..., state: _Optional[str] = ..., round: _Optional[int] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_A_ROUND_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    SEATS_FIELD_NUMBER: _ClassVar[int]
    round: int
    iterations: int
    clients: int
    evaluated: bool
    seconds_a_round: float
    loss: float
    waiting: str
    seats: _containers.RepeatedCompositeFieldContainer[RunStatus.Seat]
    def __init__(self, round: _Optional[int] = ..., iterations: _Optional[int] = ..., clients: _Optional[int] = ..., evaluated: bool = ..., seconds_a_round: _Optional[float] = ..., loss: _Optional[float] = ..., waiting: _Optional[str] = ..., seats: _Optional[_Iterable[_Union[RunStatus.Seat, _Mapping]]] = ...) -> None: ...
