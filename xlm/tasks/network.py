"""One transformer with the tasks that share it: all that a checkpoint's weights describe."""

from torch import Tensor, nn

from xlm.config import TrainOptions
from xlm.data.languages import Languages
from xlm.nn.transformer import Transformer, TransformerConfig
from xlm.tasks import task_classes
from xlm.text.tokenizer import Tokenizer


class Network(nn.Module):
    def __init__(
        self,
        options: TrainOptions,
        config: TransformerConfig,
        tokenizer: Tokenizer,
        languages: Languages,
    ) -> None:
        super().__init__()
        self.options, self.tokenizer, self.languages = options, tokenizer, languages
        self.transformer = Transformer(config)
        self.by_name = {
            name: task(tokenizer, options, languages=languages, transformer=self.transformer)
            for name, task in task_classes(options.task).items()
        }
        self.tasks = nn.ModuleDict({n.replace(".", "_"): task for n, task in self.by_name.items()})

    def weights(self) -> dict[str, Tensor]:
        """`transformer.*` once, then each task's own `tasks.NAME.*`. They share our storage."""
        return {
            name: tensor
            for name, tensor in self.state_dict().items()
            if name.split(".")[0:3:2] != ["tasks", "transformer"]
        }

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        ours = self.weights()
        if {n: t.shape for n, t in ours.items()} != {n: t.shape for n, t in weights.items()}:
            raise ValueError("its weights do not fit the model that it describes")
        for name, tensor in ours.items():
            tensor.copy_(weights[name])

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """Take what another model has. Rows for new tags and languages keep their first values."""
        for name, tensor in self.weights().items():
            if name in weights:
                given = weights[name]
                (tensor[: len(given)] if tensor.dim() else tensor).copy_(given)
