"""The flags of `--task prompted`."""

from collections.abc import Mapping
from typing import Any

from xlm.config import TrainOptions
from xlm.config.fields import option
from xlm.errors import OptionError


class PromptedOptions(TrainOptions):
    template: tuple[str, ...] = option(
        (),
        "how records become prompts and targets: dialogue, qa, translation, summary, "
        "data-to-text, sparql, sparql-knowledge, sparql-masked or a TOML file. Of several, each "
        "reads the data of its name. Implies --task prompted",
        "NAME|FILE",
        group="Prompted task",
        fixed=True,
    )
    template_text: tuple[str, ...] = option(
        (),
        "set by xlm: the templates' content, so that a run needs no template file",
        "JSON",
        fixed=True,
        derived=True,
    )
    record_len: int = option(
        0,
        "the most tokens of a record, up to which a field outgrows a limit that you have not "
        "written yourself; with 0, none does",
        least=0,
        fixed=True,
        default_help="as many as the model reads, up to 4,096",
    )
    use_placeholders: bool = option(
        False,
        "write only targets that use every placeholder of their record, and make up none",
        default_help="if nine in ten training targets do",
    )
    longest_target: int | None = option(
        None,
        "set by xlm: the most tokens to write, if the training targets outgrow their limits",
        least=1,
        fixed=True,
        derived=True,
    )

    @classmethod
    def implied_task(cls, values: Mapping[str, Any]) -> str | None:
        if values.get("template"):
            return "prompted"
        return super().implied_task(values)

    @classmethod
    def inherited_from(cls, init: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        inherited = super().inherited_from(init, values)
        # A run that goes on with the same task keeps its templates, unless it names others.
        if init["template"] and "template" not in values and values["task"] == init["task"]:
            inherited["template"] = init["template"]
            inherited["template_text"] = init["template_text"]
        return inherited

    @classmethod
    def refuse_unused(cls, flags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        if values.get("template"):
            raise OptionError(f"--template is for --task prompted, not {values['task']}.")
