"""How each family of transformers models names xlm's weights and configuration fields."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str
    classes: dict[str, str]  # class names by task: causal, masked, classifier or tagger
    base: str  # the prefix of the base model's state dict keys
    # Below the head; {} is a layer's number. Modules that share a name are one matrix there.
    modules: dict[str, str]
    head: dict[str, str]
    settings: dict[str, str]  # TransformerConfig's fields, as keys of config.json
    defaults: dict[str, Any]  # for keys that config.json leaves out
    # Keys that would change the computation, with the supported values. The first is exported.
    required: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    label_head: dict[str, str] = field(default_factory=dict)  # the classification head's modules
    pooling: dict[str, Any] = field(default_factory=dict)  # keys that select xlm's pooling

    def head_of(self, kind: str) -> dict[str, str]:
        """Map the state dict keys of a classifier's or a tagger's head to those of transformers."""
        modules = self.label_head if kind == "classifier" else {"output": "classifier"}
        return {f"{a}.{p}": f"{b}.{p}" for a, b in modules.items() for p in ("weight", "bias")}


LABELLING_TASKS = {"classifier": "classify", "tagger": "tag"}  # by the kind of class


def _labellers(name: str) -> dict[str, str]:
    return {
        "classifier": f"{name}ForSequenceClassification",
        "tagger": f"{name}ForTokenClassification",
    }


def _block(prefix: str, **modules: str) -> dict[str, str]:
    owners = dict.fromkeys(("query", "key", "value", "output"), "attention.")
    owners |= dict.fromkeys(("query_norm", "key_norm"), "attention.")
    owners |= dict.fromkeys(("gate", "up", "down"), "feed_forward.")
    return {f"blocks.{{}}.{owners.get(n, '')}{n}": prefix + name for n, name in modules.items()}


_SIZES = {
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "tied_embed": "tie_word_embeddings",
}

_LLAMA = Family(
    "llama",
    {"causal": "LlamaForCausalLM"},
    "model.",
    {"embedding": "embed_tokens", "norm": "norm"}
    | _block(
        "layers.{}.",
        attention_norm="input_layernorm",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        output="self_attn.o_proj",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        feed_forward_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
    ),
    {"head": "lm_head"},
    _SIZES | {"norm_eps": "rms_norm_eps"},
    {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)},
)

_GPT2 = Family(
    "gpt2",
    {"causal": "GPT2LMHeadModel"},
    "transformer.",
    {"embedding": "wte", "position_embedding": "wpe", "norm": "ln_f"}
    | _block(
        "h.{}.",
        attention_norm="ln_1",
        query="attn.c_attn",
        key="attn.c_attn",
        value="attn.c_attn",
        output="attn.c_proj",
        feed_forward_norm="ln_2",
        up="mlp.c_fc",
        down="mlp.c_proj",
    ),
    {"head": "lm_head"},
    _SIZES
    | {
        "embed_dim": "n_embd",
        "intermediate_size": "n_inner",
        "layers": "n_layer",
        "heads": "n_head",
    }
    | {"positions": "n_positions", "norm_eps": "layer_norm_epsilon", "dropout": "resid_pdrop"},
    {"tie_word_embeddings": True, "layer_norm_epsilon": 1e-5, "resid_pdrop": 0.1},
    {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
)

_BERT = Family(
    "bert",
    {"masked": "BertForMaskedLM", "causal": "BertLMHeadModel"} | _labellers("Bert"),
    "bert.",
    {
        "embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "segment_embedding": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
    }
    | _block(
        "encoder.layer.{}.",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        feed_forward_norm="output.LayerNorm",
    ),
    {
        "before_head.0": "cls.predictions.transform.dense",
        "before_head.2": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "output_bias": "cls.predictions.bias",
    },
    _SIZES
    | {"positions": "max_position_embeddings", "segments": "type_vocab_size"}
    | {"norm_eps": "layer_norm_eps", "dropout": "hidden_dropout_prob"},
    {"tie_word_embeddings": True, "layer_norm_eps": 1e-12, "hidden_dropout_prob": 0.1},
    {"hidden_act": ("gelu",), "position_embedding_type": ("absolute",)},
    {"dense": "bert.pooler.dense", "output": "classifier"},
)

_XLM = Family(
    "xlm",
    {"masked": "XLMWithLMHeadModel", "causal": "XLMWithLMHeadModel"} | _labellers("XLM"),
    "transformer.",
    {
        "embedding": "embeddings",
        "position_embedding": "position_embeddings",
        "segment_embedding": "lang_embeddings",
        "norm": "layer_norm_emb",
    }
    | _block(
        "",
        query="attentions.{}.q_lin",
        key="attentions.{}.k_lin",
        value="attentions.{}.v_lin",
        output="attentions.{}.out_lin",
        attention_norm="layer_norm1.{}",
        up="ffns.{}.lin1",
        down="ffns.{}.lin2",
        feed_forward_norm="layer_norm2.{}",
    ),
    {"head": "pred_layer.proj", "output_bias": "pred_layer.proj.bias"},
    {name: _SIZES[name] for name in ("vocab_size", "tied_embed")}
    | {"embed_dim": "emb_dim", "layers": "n_layers", "heads": "n_heads", "dropout": "dropout"}
    | {"positions": "max_position_embeddings", "norm_eps": "layer_norm_eps"},
    {"tie_word_embeddings": True, "layer_norm_eps": 1e-12, "dropout": 0.1},
    {"gelu_activation": (True,), "asm": (False,)},
    {"output": "sequence_summary.summary"},
    {"summary_type": "first", "summary_activation": None},
)

_DISTILBERT = Family(
    "distilbert",
    {"masked": "DistilBertForMaskedLM"} | _labellers("DistilBert"),
    "distilbert.",
    {name: _BERT.modules[name] for name in ("embedding", "position_embedding", "norm")}
    | _block(
        "transformer.layer.{}.",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        feed_forward_norm="output_layer_norm",
    ),
    {
        "before_head.0": "vocab_transform",
        "before_head.2": "vocab_layer_norm",
        "head": "vocab_projector",
        "output_bias": "vocab_projector.bias",
    },
    _SIZES
    | {
        "embed_dim": "dim",
        "intermediate_size": "hidden_dim",
        "layers": "n_layers",
        "heads": "n_heads",
    }
    | {"positions": "max_position_embeddings", "dropout": "dropout"},
    {"tie_word_embeddings": True, "dropout": 0.1},
    {"activation": ("gelu",)},
    {"dense": "pre_classifier", "output": "classifier"},
)

_MODERNBERT = Family(
    "modernbert",
    {"masked": "ModernBertForMaskedLM"} | _labellers("ModernBert"),
    "model.",
    {"embedding": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm"}
    | {"norm": "final_norm"}
    | _block(
        "layers.{}.",
        attention_norm="attn_norm",
        query="attn.Wqkv",
        key="attn.Wqkv",
        value="attn.Wqkv",
        output="attn.Wo",
        feed_forward_norm="mlp_norm",
        gate="mlp.Wi",
        up="mlp.Wi",
        down="mlp.Wo",
    ),
    {
        "before_head.0": "head.dense",
        "before_head.2": "head.norm",
        "head": "decoder",
        "output_bias": "decoder.bias",
    },
    _SIZES | {"norm_eps": "norm_eps"},
    {"tie_word_embeddings": True, "norm_eps": 1e-5, "max_position_embeddings": 8192}
    | {"local_attention": 128, "global_attn_every_n_layers": 3}
    | {"global_rope_theta": 160_000, "local_rope_theta": 10_000},
    {"hidden_activation": ("gelu",), "classifier_activation": ("gelu",), "decoder_bias": (True,)}
    | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), (False,)),
    {"output": "classifier"},
    {"classifier_pooling": "mean"},
)

_QWEN_REQUIRED = _LLAMA.required | {"use_sliding_window": (False,)}


def _roberta(name: str) -> Family:
    head = {
        "before_head.0": "lm_head.dense",
        "before_head.2": "lm_head.layer_norm",
        "head": "lm_head.decoder",
        "output_bias": "lm_head.bias",
    }
    classes = {"masked": f"{name}ForMaskedLM", "causal": f"{name}ForCausalLM"}
    return dataclasses.replace(
        _BERT,
        classes=classes | _labellers(name),
        base="roberta.",
        head=head,
        label_head={"dense": "classifier.dense", "output": "classifier.out_proj"},
    )


# By config.json's model_type.
FAMILIES = {
    "gpt2": _GPT2,
    "bert": _BERT,
    "roberta": _roberta("Roberta"),
    "xlm-roberta": _roberta("XLMRoberta"),
    "camembert": _roberta("Camembert"),
    "distilbert": _DISTILBERT,
    "modernbert": _MODERNBERT,
    "llama": _LLAMA,
    "mistral": dataclasses.replace(_LLAMA, classes={"causal": "MistralForCausalLM"}),
    "qwen2": dataclasses.replace(
        _LLAMA,
        classes={"causal": "Qwen2ForCausalLM"},
        required=_QWEN_REQUIRED,
    ),
    "qwen3": dataclasses.replace(
        _LLAMA,
        classes={"causal": "Qwen3ForCausalLM"},
        defaults=_LLAMA.defaults | {"head_dim": 128, "max_position_embeddings": 32_768},
        required=_QWEN_REQUIRED,
    ),
    "eurobert": dataclasses.replace(
        _LLAMA,
        classes={"masked": "EuroBertForMaskedLM"} | _labellers("EuroBert"),
        label_head={"dense": "dense", "output": "classifier"},
        pooling={"classifier_pooling": "mean"},
    ),
    "xlm": _XLM,
}
