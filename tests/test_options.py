from typing import get_args

import pytest

from tests.commands import ROOT, call
from tests.models import save_tiny
from zo_fed.config.flags import all_fields
from zo_fed.config.grid import read_grid
from zo_fed.config.sources import read_options
from zo_fed.errors import InputError


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "run.yaml").write_text(
        "seed: 1\nnum-pert: 1\nmu: 1e-2\nrpc_master_port: 9\n"
    )
    monkeypatch.setenv("ZO_FED_SEED", "2")
    monkeypatch.setenv("ZO_FED_NUM_PERT", "2")
    given, local = read_options({"seed": "3"}, file)
    assert given.values == {"seed": 3, "num_pert": 2, "mu": 0.01}
    assert local.model_dump(exclude_unset=True) == {"rpc_master_port": 9}


SWEEP = ROOT / "configs/sweep.yaml"


@pytest.mark.parametrize(
    "file", sorted({*(ROOT / "configs").rglob("*.yaml")} - {SWEEP}), ids=lambda path: path.name
)
def test_each_config_is_valid_and_opens_with_its_command(file):
    assert (read_options({}, file)[0].resolve().iterations > 1) == (file.stem != "zero-shot")
    assert f"--config {file.relative_to(ROOT)}" in file.read_text().splitlines()[0]


def test_the_sweep_is_valid_and_opens_with_its_command():
    runs, _ = read_grid(SWEEP, {})
    assert [given.resolve().iterations > 1 for given, _ in runs.values()] == [True] * 6
    assert "zo-fed sweep configs/sweep.yaml" in SWEEP.read_text().splitlines()[0]


def test_one_client_needs_no_second_flag():
    assert read_options({"num_clients": "1"})[0].resolve().num_sample_clients == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --num-perts=3", "no option --num-perts; did you mean --num-pert?"),
        ("run --iter=3", "no option --iter"),
        ("run --mu=0", "--mu=0 is not valid: it should be greater than or equal to 0.000001"),
        ("run --mu=1e-30", "--mu=1e-30 is not valid"),
        ("run --lr=nan", "--lr=nan is not valid"),
        ("run --seed=x", "--seed=x is not valid"),
        ("run --dataset=stt2", "did you mean sst2?"),
        ("run --dataset=mnist --lora", "--lora is for language models"),
        ("run --method=fast --lora", "do not go together"),
        ("run --method=fast --compression=sign", "one bit is too coarse"),
        ("run --method=fast --dp-epsilon=3", "no clip bounds"),
        ("run --method=fast --num-inputs=1000", "is over 65,536"),
        ("run --time-budget=9 --final-num-pert=9", "--final-num-pert needs --iterations"),
        ("run --pass-budget=9 --dp-epsilon=3 --lr=1", "--dp-epsilon needs --iterations"),
        ("simulate --data-mode=own --dirichlet-alpha=0.1", "do not go together"),
        ("run --prompt={text", "a brace without a partner"),
        ("run --prompt={text!r}", "a column's name alone"),
        ("run --prompt=text", "it names no column"),
        ("run --answers=bad,good", "as in neg=bad,pos=good"),
        ("run --answers=1=bad,1.0=good", "is there twice"),
        ("run --optimizer=adam --momentum=0.9", "Adam's momentum is --beta1"),
        ("run --aggregation=krum", "needs --num-sample-clients=5 or more"),
        ("run --aggregation=medain", "did you mean median?"),
        ("run --aggregation-mode=async --aggregation=median", "do not go together"),
        ("run --beta1=0.5", "--beta1 would have no effect without --optimizer=adam"),
        ("run --hessian-smooth=0.5", "no effect with --method=rge; it is for hiso"),
        ("run --server-lr=0.5", "no effect with --method=rge; it is for ferret, fedavg"),
        ("simulate --method=fedavg --beta1=0.5", "no effect with --method=fedavg"),
        ("simulate --method=fedavg --num-pert=5", "no effect with --method=fedavg"),
        ("run --num-byz=1", "no effect without --aggregation or --byz-type"),
        ("run --commit-replies=1", "no effect without --aggregation-mode=async"),
        ("run --dp-record=file", "--dp-record is for `zo-fed client`"),
        ("client --dp-record=file", "no effect without this client's own --dp-epsilon"),
        ("run --aggregation=median", "needs --num-sample-clients=3 or more"),
        ("run --threads=99999999999", "--threads=99999999999 is not valid"),
        ("run --weight-decay=1e300", "--weight-decay=1e300 is not valid"),
        ("run --dp-clip=1", "no effect without --dp-epsilon"),
        ("run --iid --dirichlet-alpha=0.1", "no effect without --no-iid"),
        ("run --dp-epsilon=1", "needs --lr"),
        ("run --dp-epsilon=1 --lr=1 --weighting=examples", "number of examples is private"),
        ("run --method=fedavg", "use `zo-fed simulate`"),
        ("run --final-num-pert=2", "--num-pert=5 is more than --final-num-pert=2"),
        ("run --plugin=nowhere.py", "nowhere.py is not a file"),
        ("run --plugin=nowhere", "no module is named nowhere"),
        ("run --device=gpu", "auto, cpu, cuda, cuda:N or mps"),
        ("client --num-clients=2 --num-sample-clients=3", "is more than --num-clients=2"),
        ("master --num-sample-clients=4 --rpc_master_port=0", "is more than --num-clients=3"),
        ("simulate --rank=2", "--rank=2 needs --perturbation=lowrank"),
        ("run --method=fast --lr=0.000005", "Leave out --lr, --mu and --num-pert"),
        ("run --large-model=./nowhere", "./nowhere is not a folder"),
        ("run --data-dir=nowhere", "nowhere is not a folder"),
        ("run --config=nowhere.yaml", "cannot read nowhere.yaml"),
        ("master --rpc_master_addr=0.0.0.0", "Run `zo-fed provision DIR`"),
        ("client --rpc_master_addr=0.0.0.0", "add --insecure to every role"),
        ("client --insecure --credentials=.", "contradict each other"),
        ("client --credentials=.", "name one role's folder"),
        ("master --min-clients=4 --rpc_master_port=0", "is more than --num-clients=3"),
        ("status nowhere", "nowhere is not a run folder"),
        ("score nowhere", "nowhere is not a run folder"),
        ("score nowhere --round=last", '"last" is neither a round nor "best"'),
        ("train", "there is no command train"),
    ],
)
def test_bad_options_give_one_line_and_create_nothing(arguments, message, capsys, tmp_path):
    assert call(*arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("iteration: 3", "unknown option iteration; did you mean iterations?"),
        ("- 3", "should hold lines of"),
        ("seed: [1, 2]", "takes a single value"),
        ("seed: [", "is not valid YAML"),
        ("momentum: 2", "run.yaml: momentum=2 is not valid"),
    ],
)
def test_a_bad_config_file_names_the_cause(text, message, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(text)
    assert call("run", "--config=run.yaml") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "does not load"),
        ("*.safetensors", "does not load"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_a_model_with_files_missing_is_named(flags, tmp_path, capsys, pattern, message):
    save_tiny(tmp_path / "model")
    for file in (tmp_path / "model").glob(pattern):
        file.unlink()
    assert call("simulate", *flags, "--large-model=model") == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("error: --large-model")
    assert message in error


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--max-length=65", "over the model's 64 positions"),
        ("--num-clients=401", "more than the 400 training examples"),
        ("--device=cuda:99", "CUDA devices"),
        ("--model-dtype=int8", "would have no effect, as every matrix is trained"),
    ],
)
def test_options_that_the_model_or_machine_rules_out_leave_the_folder_free(
    flags, capsys, option, message
):
    assert call("simulate", *flags, option, "--output-dir=run") == 2
    assert message in capsys.readouterr().err
    assert call("simulate", *flags, "--iterations=1", "--seed=7", "--output-dir=run") == 0


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("simualte", "simulate"),
        ("run --num-perts=1", "--num-pert"),
        ("run --dataset=SST-2", "sst2"),
        ("run --method=Fast", "fast"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(typed, meant, capsys):
    assert call(*typed.split()) == 2
    assert f"did you mean {meant}?" in capsys.readouterr().err


NUMERIC = [
    name
    for name, field in all_fields().items()
    if {int, float} & {field.annotation, *get_args(field.annotation)}
]


@pytest.mark.parametrize("value", ["-1", "1e300", "9" * 40, "inf"])
def test_no_number_is_taken_that_would_overflow(value):
    assert len(NUMERIC) > 40
    for name in NUMERIC:
        with pytest.raises(InputError, match="is not valid"):
            read_options({name: value})


@pytest.mark.parametrize("name", ["rge", "hiso", "lora", "adam", "fedavg", "fedyogi"])
def test_a_config_that_release_0_1_wrote_is_still_taken(name):
    given, _ = read_options({}, ROOT / f"tests/stored_runs/format-1/{name}/config.yaml")
    assert given.resolve().iterations == 4


def test_its_config_for_fast_is_refused_as_those_options_now_mean_something_else():
    given, _ = read_options({}, ROOT / "tests/stored_runs/format-1/fast/config.yaml")
    with pytest.raises(InputError, match="--perturbation would have no effect"):
        given.resolve()
