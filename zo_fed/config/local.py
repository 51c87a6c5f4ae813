"""The options that belong to one process, and not to the run."""

from typing import Literal

from zo_fed.config.section import Folder, Section, option
from zo_fed.engine.options import HardwareOptions
from zo_fed.master.options import WaitingOptions
from zo_fed.participant.options import ClientOptions
from zo_fed.rpc.options import ConnectionOptions


class FileOptions(Section):
    """Files"""

    data_dir: Folder | None = option(
        None,
        "Read the data from here instead of the Hub. Give a folder with train.* and perhaps "
        "validation.* and test.*, or a single file.",
    )
    output_dir: Folder | None = option(
        None,
        "The run folder. If it already holds this run, the run resumes. By default a new folder "
        "is made under runs/.",
    )
    log_to_tensorboard: bool = option(
        False, "Also write the metrics for TensorBoard, in the run folder's tensorboard/."
    )
    report_to: Literal["mlflow", "wandb"] | None = option(
        None, "Send the metrics and the options to MLflow or to Weights & Biases as the run goes."
    )
    plugin: str | None = option(
        None,
        "Python files or modules of your own, separated by commas, which are imported first. They "
        "can register tasks, methods and more.",
    )


LOCAL_SECTIONS = (FileOptions, ConnectionOptions, ClientOptions, WaitingOptions, HardwareOptions)


class Local(FileOptions, ConnectionOptions, ClientOptions, WaitingOptions, HardwareOptions):
    """All of a process's own options. Each package sees only its section of them."""
