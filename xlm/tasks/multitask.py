"""One transformer with the tasks that share it: the model that a checkpoint stores."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xlm.config import TrainOptions
from xlm.data.formats import DataFormat
from xlm.data.languages import Languages
from xlm.errors import OptionError
from xlm.lexicon.lexicon import Lexicon
from xlm.metrics.base import Metrics
from xlm.nn.adapters import Adapter
from xlm.nn.stock import check_shortcuts
from xlm.nn.transformer import Block, Transformer, TransformerConfig
from xlm.tasks.base import Task
from xlm.tasks.lookup import metrics_of, task_classes
from xlm.tasks.model_config import transformer_config
from xlm.text.tokenizer import Tokenizer


def data_formats(options: TrainOptions) -> list[DataFormat]:
    """Return the distinct data formats of the tasks that the options name."""
    format_classes = dict.fromkeys(task.data for task in task_classes(options.task).values())
    return [format_class(options) for format_class in format_classes]


def network_config(
    options: TrainOptions, vocab_size: int, languages: int, trained: TransformerConfig | None = None
) -> TransformerConfig:
    """Return the transformer config for all the tasks that the options name."""
    writes = any(task.writes_controls(options) for task in task_classes(options.task).values())
    config = transformer_config(options, vocab_size, languages, trained)
    return dataclasses.replace(config, adapter_writes=writes)


class WeightMismatch(ValueError):
    """A stored weight, named by the argument, is missing or does not fit the model."""


class MultiTaskModel(nn.Module):
    """The `transformer`, and `by_name` the tasks that --task names."""

    def __init__(
        self,
        options: TrainOptions,
        config: TransformerConfig,
        tokenizer: Tokenizer,
        languages: Languages,
        *,
        skip_init: bool = False,
        imported: dict[str, Any] | None = None,
    ) -> None:
        """`skip_init` is for loading. `imported` describes its Hugging Face origin, if any."""
        super().__init__()
        self.options = options
        self.tokenizer = tokenizer
        self.languages = languages
        self.imported = imported
        self.earlier_adapters: dict[str, dict[str, Any]] = {}  # the adapters of earlier runs
        # By direction, as in en-de. The tasks share this very dict, so it is filled in place.
        self.lexicons: dict[str, Lexicon] = {}
        self.base_lexicons: dict[str, Lexicon] = {}  # from before its adapters, for further ones

        classes = task_classes(options.task)
        far_heads = any(task.needs_far_heads(options) for task in classes.values())
        self.transformer = Transformer(
            config,
            skip_init=skip_init,
            weight_init=options.weight_init,
            far_heads=far_heads,
            target_position=options.target_position,
        )
        self.transformer.checkpoint_activations = options.checkpoint_activations

        self.by_name: dict[str, Task] = {}
        # This registers the tasks' own parameters. The name of a module cannot have a dot.
        self.tasks = nn.ModuleDict()
        for name, task_class in classes.items():
            task = self._build_task(name, task_class)
            self.by_name[name] = task
            self.tasks[name.replace(".", "_")] = task
        for task in self.by_name.values():
            check_shortcuts(task.transformer)  # A task's __init__ may have changed the model.

    def _build_task(self, name: str, task_class: type[Task]) -> Task:
        transformer = self.transformer.through(name)  # with the task's own adapter, if it has one
        task = task_class(
            self.tokenizer, self.options, languages=self.languages, transformer=transformer
        )
        if task.transformer is not transformer:
            raise OptionError(
                f"{task_class.__name__} replaces self.transformer, but checkpoints store only the "
                "one that a task is given, which all tasks share. Change that one in place, as in "
                "self.transformer.blocks[0] = MyBlock(…), and keep further modules under other "
                "names."
            )
        task.lexicons = self.lexicons
        return task

    @property
    def metrics(self) -> Metrics:
        return metrics_of(type(task) for task in self.by_name.values())

    def empty_copy(self) -> "MultiTaskModel":
        """Return the same model with uninitialized weights, leaving the random numbers alone."""
        with torch.random.fork_rng(devices=[]):
            copy = MultiTaskModel(
                self.options,
                self.transformer.config,
                self.tokenizer,
                self.languages,
                skip_init=True,
                imported=self.imported,
            )
        copy.lexicons.update(self.lexicons)
        return copy

    def block_matrices(self) -> set[Tensor]:
        """Return the matrices of all blocks and adapters, but no embeddings."""
        blocks = [module for module in self.modules() if isinstance(module, Block | Adapter)]
        blocks += self.transformer.layers  # a researcher's own blocks may be of any class
        matrices: set[Tensor] = set()
        for block in blocks:
            for name, weight in block.named_parameters():
                if weight.dim() == 2 and not name.endswith("rows.weight"):
                    matrices.add(weight)
        return matrices

    def weights(self) -> dict[str, Tensor]:
        """Return the state dict with `transformer.*` only once, then each `tasks.NAME.*`."""
        # Every task refers to the shared transformer; store it once.
        duplicates = tuple(f"tasks.{name}.transformer." for name in self.tasks)
        state = self.state_dict()
        return {name: weight for name, weight in state.items() if not name.startswith(duplicates)}

    def load_weights(self, weights: dict[str, Tensor], shared: Mapping[str, Tensor] = {}) -> None:
        """Copy `weights` into the model. The `shared` tensors are aliased instead of copied."""
        targets = self.weights()
        stored = {**weights, **shared}
        for name in sorted(targets.keys() | stored.keys()):
            is_in_both = name in targets and name in stored
            if not is_in_both or targets[name].shape != stored[name].shape:
                raise WeightMismatch(name)
        for name, tensor in weights.items():
            targets[name].copy_(tensor)
        for name, tensor in shared.items():
            self.get_parameter(name).data = tensor.data
