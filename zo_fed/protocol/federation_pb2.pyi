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
    __slots__ = ("role", "options", "pinned_id", "former_id", "served", "idle_options")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CLIENT: _ClassVar[Hello.Role]
        EVALUATOR: _ClassVar[Hello.Role]
    CLIENT: Hello.Role
    EVALUATOR: Hello.Role
    class Range(_message.Message):
        __slots__ = ("first", "stop", "step")
        FIRST_FIELD_NUMBER: _ClassVar[int]
        STOP_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        first: int
        stop: int
        step: int
        def __init__(self, first: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...
    ROLE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PINNED_ID_FIELD_NUMBER: _ClassVar[int]
    FORMER_ID_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    IDLE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    role: Hello.Role
    options: str
    pinned_id: int
    former_id: int
    served: Hello.Range
    idle_options: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, role: _Optional[_Union[Hello.Role, str]] = ..., options: _Optional[str] = ..., pinned_id: _Optional[int] = ..., former_id: _Optional[int] = ..., served: _Optional[_Union[Hello.Range, _Mapping]] = ..., idle_options: _Optional[_Iterable[str]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("spec", "client_id", "run")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    spec: str
    client_id: int
    run: int
    def __init__(self, spec: _Optional[str] = ..., client_id: _Optional[int] = ..., run: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("pins", "round", "checksum", "rebuilt", "shares", "labels", "general_engine", "keys")
    class PinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PINS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    REBUILT_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GENERAL_ENGINE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    pins: _containers.ScalarMap[str, str]
    round: int
    checksum: int
    rebuilt: bool
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    labels: _containers.RepeatedScalarFieldContainer[str]
    general_engine: bool
    keys: _containers.RepeatedCompositeFieldContainer[SignedKey]
    def __init__(self, pins: _Optional[_Mapping[str, str]] = ..., round: _Optional[int] = ..., checksum: _Optional[int] = ..., rebuilt: bool = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ..., labels: _Optional[_Iterable[str]] = ..., general_engine: bool = ..., keys: _Optional[_Iterable[_Union[SignedKey, _Mapping]]] = ...) -> None: ...

class SignedKey(_message.Message):
    __slots__ = ("client_id", "key", "signature", "certificate")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    client_id: int
    key: bytes
    signature: bytes
    certificate: bytes
    def __init__(self, client_id: _Optional[int] = ..., key: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., certificate: _Optional[bytes] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("examples", "of_each_label")
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    OF_EACH_LABEL_FIELD_NUMBER: _ClassVar[int]
    examples: int
    of_each_label: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, examples: _Optional[int] = ..., of_each_label: _Optional[_Iterable[int]] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("values", "codes", "scale", "count", "bits")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    codes: bytes
    scale: float
    count: int
    bits: int
    def __init__(self, values: _Optional[_Iterable[float]] = ..., codes: _Optional[bytes] = ..., scale: _Optional[float] = ..., count: _Optional[int] = ..., bits: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("round", "lr", "steps", "family", "rule")
    class Family(_message.Message):
        __slots__ = ("perturbation", "rank", "tensors", "scaling", "level")
        PERTURBATION_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        SCALING_FIELD_NUMBER: _ClassVar[int]
        LEVEL_FIELD_NUMBER: _ClassVar[int]
        perturbation: str
        rank: int
        tensors: str
        scaling: str
        level: float
        def __init__(self, perturbation: _Optional[str] = ..., rank: _Optional[int] = ..., tensors: _Optional[str] = ..., scaling: _Optional[str] = ..., level: _Optional[float] = ...) -> None: ...
    class Rule(_message.Message):
        __slots__ = ("name", "momentum", "weight_decay", "beta1", "beta2", "preconditioning")
        NAME_FIELD_NUMBER: _ClassVar[int]
        MOMENTUM_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
        BETA1_FIELD_NUMBER: _ClassVar[int]
        BETA2_FIELD_NUMBER: _ClassVar[int]
        PRECONDITIONING_FIELD_NUMBER: _ClassVar[int]
        name: str
        momentum: float
        weight_decay: float
        beta1: float
        beta2: float
        preconditioning: float
        def __init__(self, name: _Optional[str] = ..., momentum: _Optional[float] = ..., weight_decay: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., preconditioning: _Optional[float] = ...) -> None: ...
    class Terms(_message.Message):
        __slots__ = ("coefficients", "address", "indices", "right_address", "tensor", "columns", "depth")
        COEFFICIENTS_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        INDICES_FIELD_NUMBER: _ClassVar[int]
        RIGHT_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        DEPTH_FIELD_NUMBER: _ClassVar[int]
        coefficients: Row
        address: str
        indices: _containers.RepeatedScalarFieldContainer[int]
        right_address: str
        tensor: int
        columns: int
        depth: int
        def __init__(self, coefficients: _Optional[_Union[Row, _Mapping]] = ..., address: _Optional[str] = ..., indices: _Optional[_Iterable[int]] = ..., right_address: _Optional[str] = ..., tensor: _Optional[int] = ..., columns: _Optional[int] = ..., depth: _Optional[int] = ...) -> None: ...
    class Step(_message.Message):
        __slots__ = ("terms",)
        TERMS_FIELD_NUMBER: _ClassVar[int]
        terms: _containers.RepeatedCompositeFieldContainer[Entry.Terms]
        def __init__(self, terms: _Optional[_Iterable[_Union[Entry.Terms, _Mapping]]] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    round: int
    lr: float
    steps: _containers.RepeatedCompositeFieldContainer[Entry.Step]
    family: Entry.Family
    rule: Entry.Rule
    def __init__(self, round: _Optional[int] = ..., lr: _Optional[float] = ..., steps: _Optional[_Iterable[_Union[Entry.Step, _Mapping]]] = ..., family: _Optional[_Union[Entry.Family, _Mapping]] = ..., rule: _Optional[_Union[Entry.Rule, _Mapping]] = ...) -> None: ...

class Format1Entry(_message.Message):
    __slots__ = ("round", "lr", "steps")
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
        late: _containers.RepeatedCompositeFieldContainer[Format1Entry.Step]
        round: int
        def __init__(self, slopes: _Optional[_Iterable[float]] = ..., codes: _Optional[bytes] = ..., scale: _Optional[float] = ..., count: _Optional[int] = ..., late: _Optional[_Iterable[_Union[Format1Entry.Step, _Mapping]]] = ..., round: _Optional[int] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    round: int
    lr: float
    steps: _containers.RepeatedCompositeFieldContainer[Format1Entry.Step]
    def __init__(self, round: _Optional[int] = ..., lr: _Optional[float] = ..., steps: _Optional[_Iterable[_Union[Format1Entry.Step, _Mapping]]] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("kind", "base_round", "client_ids", "lr", "phase", "message", "entries", "cohort")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MEASURE: _ClassVar[Instruction.Kind]
        SCORE: _ClassVar[Instruction.Kind]
        CALIBRATE: _ClassVar[Instruction.Kind]
        FOLLOW: _ClassVar[Instruction.Kind]
        CATCH_UP: _ClassVar[Instruction.Kind]
        CHECK: _ClassVar[Instruction.Kind]
        TEST: _ClassVar[Instruction.Kind]
        LABELS: _ClassVar[Instruction.Kind]
        MASK: _ClassVar[Instruction.Kind]
    MEASURE: Instruction.Kind
    SCORE: Instruction.Kind
    CALIBRATE: Instruction.Kind
    FOLLOW: Instruction.Kind
    CATCH_UP: Instruction.Kind
    CHECK: Instruction.Kind
    TEST: Instruction.Kind
    LABELS: Instruction.Kind
    MASK: Instruction.Kind
    class Cohort(_message.Message):
        __slots__ = ("client_ids", "keys", "number")
        CLIENT_IDS_FIELD_NUMBER: _ClassVar[int]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        client_ids: _containers.RepeatedScalarFieldContainer[int]
        keys: _containers.RepeatedCompositeFieldContainer[SignedKey]
        number: int
        def __init__(self, client_ids: _Optional[_Iterable[int]] = ..., keys: _Optional[_Iterable[_Union[SignedKey, _Mapping]]] = ..., number: _Optional[int] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    BASE_ROUND_FIELD_NUMBER: _ClassVar[int]
    CLIENT_IDS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    kind: Instruction.Kind
    base_round: int
    client_ids: _containers.RepeatedScalarFieldContainer[int]
    lr: float
    phase: int
    message: _containers.RepeatedScalarFieldContainer[float]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    cohort: Instruction.Cohort
    def __init__(self, kind: _Optional[_Union[Instruction.Kind, str]] = ..., base_round: _Optional[int] = ..., client_ids: _Optional[_Iterable[int]] = ..., lr: _Optional[float] = ..., phase: _Optional[int] = ..., message: _Optional[_Iterable[float]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., cohort: _Optional[_Union[Instruction.Cohort, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("rows", "loss", "forward_passes", "client_id", "cut", "weight_bytes", "outcome", "score", "labels", "masked")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MEASURED: _ClassVar[Measurement.Outcome]
        NOT_FINITE: _ClassVar[Measurement.Outcome]
        BUDGET_SPENT: _ClassVar[Measurement.Outcome]
        OTHER_COHORT: _ClassVar[Measurement.Outcome]
    MEASURED: Measurement.Outcome
    NOT_FINITE: Measurement.Outcome
    BUDGET_SPENT: Measurement.Outcome
    OTHER_COHORT: Measurement.Outcome
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_PASSES_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    loss: float
    forward_passes: float
    client_id: int
    cut: int
    weight_bytes: int
    outcome: Measurement.Outcome
    score: Score
    labels: _containers.RepeatedScalarFieldContainer[str]
    masked: bytes
    def __init__(self, rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., loss: _Optional[float] = ..., forward_passes: _Optional[float] = ..., client_id: _Optional[int] = ..., cut: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., outcome: _Optional[_Union[Measurement.Outcome, str]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., labels: _Optional[_Iterable[str]] = ..., masked: _Optional[bytes] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("loss", "metrics", "examples", "cut", "headline", "confusion", "labels")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ConfusionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    LOSS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    HEADLINE_FIELD_NUMBER: _ClassVar[int]
    CONFUSION_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    loss: float
    metrics: _containers.ScalarMap[str, float]
    examples: int
    cut: int
    headline: str
    confusion: _containers.ScalarMap[int, int]
    labels: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, loss: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., examples: _Optional[int] = ..., cut: _Optional[int] = ..., headline: _Optional[str] = ..., confusion: _Optional[_Mapping[int, int]] = ..., labels: _Optional[_Iterable[str]] = ...) -> None: ...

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
        REWIND: _ClassVar[Goodbye.Cause]
    FINISHED: Goodbye.Cause
    REFUSED: Goodbye.Cause
    STOPPED: Goodbye.Cause
    LATER: Goodbye.Cause
    OCCUPIED: Goodbye.Cause
    REBUILD: Goodbye.Cause
    REWIND: Goodbye.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    cause: Goodbye.Cause
    reason: str
    def __init__(self, cause: _Optional[_Union[Goodbye.Cause, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("round", "iterations", "clients", "evaluated", "seconds_a_round", "loss", "waiting", "participants")
    class Participant(_message.Message):
        __slots__ = ("client_id", "state", "round")
        CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        ROUND_FIELD_NUMBER: _ClassVar[int]
        client_id: int
        state: str
        round: int
        def __init__(self, client_id: _Optional[int] = ..., state: _Optional[str] = ..., round: _Optional[int] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_A_ROUND_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PARTICIPANTS_FIELD_NUMBER: _ClassVar[int]
    round: int
    iterations: int
    clients: int
    evaluated: bool
    seconds_a_round: float
    loss: float
    waiting: str
    participants: _containers.RepeatedCompositeFieldContainer[RunStatus.Participant]
    def __init__(self, round: _Optional[int] = ..., iterations: _Optional[int] = ..., clients: _Optional[int] = ..., evaluated: bool = ..., seconds_a_round: _Optional[float] = ..., loss: _Optional[float] = ..., waiting: _Optional[str] = ..., participants: _Optional[_Iterable[_Union[RunStatus.Participant, _Mapping]]] = ...) -> None: ...
