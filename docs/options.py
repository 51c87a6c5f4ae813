"""make options

Prints options.md from the options' definitions.
"""

from zo_fed.config.flags import describe, metavar, sections
from zo_fed.config.section import flag

HEAD = """\
<!-- Written by `make options`, from the options' definitions. -->
# Options

You can give each option as a flag (`--num-pert=10`), as a key of the `--config` file
(`num-pert: 10`) or as an environment variable (`ZO_FED_NUM_PERT=10`).
[Running](running.md#options) says which of them wins.\
"""


def row(name, field) -> str:
    typed = f"`{flag(name)} {metavar(name, field)}`"
    meaning = describe(name, field)
    if field.annotation is bool:
        typed = f"`{flag(name)}`, `{flag(f'no_{name}')}`"
        meaning += f" Default: {'on' if field.default else 'off'}."
    meaning = meaning.replace("*", r"\*").replace("~", r"\~")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (typed, meaning)) + " |"


print(HEAD)
for heading, fields in sections().items():
    print(f"\n## {heading}\n\n| Option | Meaning |\n| --- | --- |")
    print(*(row(name, field) for name, field in fields.items()), sep="\n")
