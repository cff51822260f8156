"""A transformers model in a bare loop, on recorded batches. It imports nothing of xlm."""

import itertools
import json
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.speed.muon import Muon
from benchmarks.speed.switches import Switches

PAD = 1
NO_TARGET = -100
# Shares of the budget, as in xlm's default schedule.
_WARMUP = 0.05
_DECAY = 0.7
_COMPILING_BATCHES = 4  # The number of masks varies, which takes a second graph.


def build(
    name: str, config: dict[str, Any], options: dict[str, Any], attention: str = "sdpa"
) -> nn.Module:
    """Each at xlm's size and dropout, as far as it has a place for dropout."""
    dropout = config["dropout"]
    if "/" in name:
        return transformers.AutoModelForMaskedLM.from_pretrained(
            name,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=0.0,
            attn_implementation=attention,
        )
    shared = {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["embed_dim"],
        "num_hidden_layers": config["layers"],
        "num_attention_heads": config["heads"],
        "max_position_embeddings": options["bptt_len"] + 1,
        "tie_word_embeddings": True,
        "pad_token_id": PAD,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "attn_implementation": attention,
    }
    gated = {"intermediate_size": config["intermediate_size"]}
    match name:
        case "Llama":
            llama = transformers.LlamaConfig(
                **shared, **gated, rms_norm_eps=config["norm_eps"], use_cache=False
            )
            return transformers.LlamaForCausalLM(llama)
        case "GPT-2":
            gpt2 = transformers.GPT2Config(
                **shared,
                n_inner=options["hidden_dim"],
                use_cache=False,
                activation_function="gelu",  # its own is written in several slow steps
                resid_pdrop=dropout,
                embd_pdrop=dropout,
                attn_pdrop=0.0,
            )
            return transformers.GPT2LMHeadModel(gpt2)
        case "ModernBERT":
            modern = transformers.ModernBertConfig(
                **shared,
                **gated,
                sparse_prediction=True,
                cls_token_id=2,
                sep_token_id=4,
                embedding_dropout=dropout,
                mlp_dropout=dropout,
            )
            return transformers.ModernBertForMaskedLM(modern)
    bert = transformers.BertConfig(
        **shared,
        intermediate_size=options["hidden_dim"],
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.BertForMaskedLM(bert)


def mean_loss(model: nn.Module, batch: Tensor, causal: bool, padded: bool = True) -> Tensor:
    tokens, targets = batch.long()
    if causal:  # the targets are shifted already
        return F.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten())
    return model(tokens, attention_mask=tokens != PAD if padded else None, labels=targets).loss


def _optimizers(
    model: nn.Module, lr: float, muon_lr: float, in_bfloat16: bool
) -> list[torch.optim.Optimizer]:
    """With a `muon_lr`, Muon trains the blocks' matrices, and AdamW the rest."""
    matrices = {}
    rest = []
    for name, weight in model.named_parameters():
        if muon_lr and ".layers." in name and weight.dim() == 2:
            matrices[name] = weight
        else:
            rest.append(weight)
    groups = [
        {"params": [p for p in rest if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in rest if p.dim() == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, lr, (0.9, 0.98), fused=True)
    return [adamw, Muon(matrices, muon_lr, in_bfloat16)] if muon_lr else [adamw]


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    elif device == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


@torch.no_grad()
def _validation_loss(model: nn.Module, batches: list[Tensor], causal: bool, device: str) -> float:
    model.eval()
    counts = [int((batch[1] != NO_TARGET).sum()) for batch in batches]
    losses = [float(mean_loss(model, batch.to(device), causal)) for batch in batches]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def train(
    name: str,
    batches: str,
    lr: float,
    seconds: float = math.inf,
    updates: float = math.inf,
    warm_up: int = 0,
    device: str = "cpu",
    muon_lr: float = 0.0,
    switches: Sequence[Any] = (),
    validates: bool = True,
) -> dict[str, float]:
    """The `warm_up` updates are not timed, and neither is compiling."""
    products, attention, compiles = Switches(*switches)
    recorded = torch.load(batches, weights_only=True)
    options = recorded["options"]
    causal = options["task"] == "causal"
    torch.manual_seed(options["seed"])
    if device == "cuda":
        torch.set_float32_matmul_precision("high")
    if products == "oneDNN":
        # Without AMX, this keeps float32's precision, and only leaves torch's default library.
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    model = build(name, recorded["config"], options, attention).train().to(device)
    autocast = torch.autocast(device, torch.bfloat16, products == "bfloat16")
    loss_of = torch.compile(mean_loss) if compiles else mean_loss
    ready = [(batch.to(device), int((batch[0] != PAD).sum())) for batch in recorded["train"]]
    if compiles:  # another shape would compile again, on the clock
        full = max(real for _, real in ready)
        ready = [(batch, real) for batch, real in ready if real == full]
        for batch, real in ready[:_COMPILING_BATCHES]:
            with autocast:
                loss = loss_of(model, batch, causal, real < batch[0].numel())
            loss.backward()
        model.zero_grad()
    optimizers = _optimizers(model, lr, muon_lr, products == "bfloat16")
    peaks = []
    for optimizer in optimizers:
        peaks += [(group, group["lr"]) for group in optimizer.param_groups]
    began = time.perf_counter()
    tokens = 0
    for update, (batch, real) in enumerate(itertools.cycle(ready)):
        if update == warm_up:
            began = _clock(device)
            tokens = 0
        elapsed = time.perf_counter() - began if update >= warm_up else 0
        spent = max(elapsed / seconds, update / updates)
        if spent >= 1:
            break
        for group, peak in peaks:
            group["lr"] = peak * min(spent / _WARMUP, 1, (1 - spent) / _DECAY)
        with autocast:
            loss = loss_of(model, batch, causal, real < batch[0].numel())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        tokens += real
    trained = _clock(device)
    return {
        "loss": _validation_loss(model, recorded["valid"], causal, device) if validates else 0.0,
        "tokens_per_second": tokens / (trained - began),
        "training_seconds": trained - began,
        "validation_seconds": time.perf_counter() - trained,
    }


if __name__ == "__main__":
    print(json.dumps(train(**json.loads(sys.argv[1]))))
