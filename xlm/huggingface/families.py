"""How each family of transformers models names xlm's weights and configuration fields."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

# From a kind of class that predicts labels to the task that does so in xlm.
LABELLING_TASKS = {"classifier": "classify", "tagger": "tag"}


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers. Tables of names lead from xlm's to transformers'."""

    architecture: str  # a key of xlm.nn.transformer.ARCHITECTURES
    # Class names by kind: causal, masked, classifier or tagger. The first is how it is pretrained.
    classes: dict[str, str]
    base_prefix: str  # of the state dict keys of `stack_modules` and `block_modules`
    stack_modules: dict[str, str]  # the embeddings and the norm outside the blocks
    # Here {} is the layer's number. Modules that get the same name are one matrix in transformers.
    block_modules: dict[str, str]
    lm_head: dict[str, str]  # the language-model head's modules and its bias
    config_keys: dict[str, str]  # TransformerConfig's fields, as keys of config.json
    defaults: dict[str, Any]  # what transformers assumes for keys that config.json leaves out
    # Keys that would change the computation, with the supported values. The first is exported.
    supported: dict[str, tuple[Any, ...]]
    classifier_head: dict[str, str] = field(default_factory=dict)
    pooling: dict[str, Any] = field(default_factory=dict)  # keys that make it pool as xlm does

    @property
    def pretrained_as(self) -> str:
        """The kind of class that such a model is, unless its config.json says otherwise."""
        return next(iter(self.classes))

    def label_head_names(self, kind: str) -> dict[str, str]:
        """Map the state dict keys of a classifier's or a tagger's head to those of transformers."""
        # A tagger's head is one linear layer, which every family names alike.
        modules = self.classifier_head if kind == "classifier" else {"output": "classifier"}
        names = {}
        for module, hf_module in modules.items():
            names[f"{module}.weight"] = f"{hf_module}.weight"
            names[f"{module}.bias"] = f"{hf_module}.bias"
        return names


# The keys that most families use.
_COMMON_KEYS = {
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "tied_embed": "tie_word_embeddings",
}

_LLAMA = Family(
    architecture="llama",
    classes={"causal": "LlamaForCausalLM"},
    base_prefix="model.",
    stack_modules={"embedding": "embed_tokens", "norm": "norm"},
    block_modules={
        "attention_norm": "layers.{}.input_layernorm",
        "attention.query": "layers.{}.self_attn.q_proj",
        "attention.key": "layers.{}.self_attn.k_proj",
        "attention.value": "layers.{}.self_attn.v_proj",
        "attention.output": "layers.{}.self_attn.o_proj",
        "attention.query_norm": "layers.{}.self_attn.q_norm",
        "attention.key_norm": "layers.{}.self_attn.k_norm",
        "feed_forward_norm": "layers.{}.post_attention_layernorm",
        "feed_forward.gate": "layers.{}.mlp.gate_proj",
        "feed_forward.up": "layers.{}.mlp.up_proj",
        "feed_forward.down": "layers.{}.mlp.down_proj",
    },
    lm_head={"head": "lm_head"},
    config_keys={**_COMMON_KEYS, "norm_eps": "rms_norm_eps"},
    defaults={"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    supported={"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)},
)

_MISTRAL = dataclasses.replace(_LLAMA, classes={"causal": "MistralForCausalLM"})

_QWEN2 = dataclasses.replace(
    _LLAMA,
    classes={"causal": "Qwen2ForCausalLM"},
    supported={**_LLAMA.supported, "use_sliding_window": (False,)},
)

_QWEN3 = dataclasses.replace(
    _QWEN2,
    classes={"causal": "Qwen3ForCausalLM"},
    defaults={**_LLAMA.defaults, "head_dim": 128, "max_position_embeddings": 32_768},
)

# EuroBERT is Llama without the causal mask, so xlm's own encoders are exported as this.
_EUROBERT = dataclasses.replace(
    _LLAMA,
    classes={
        "masked": "EuroBertForMaskedLM",
        "classifier": "EuroBertForSequenceClassification",
        "tagger": "EuroBertForTokenClassification",
    },
    classifier_head={"dense": "dense", "output": "classifier"},
    pooling={"classifier_pooling": "mean"},
)

_GPT2 = Family(
    architecture="gpt2",
    classes={"causal": "GPT2LMHeadModel"},
    base_prefix="transformer.",
    stack_modules={"embedding": "wte", "position_embedding": "wpe", "norm": "ln_f"},
    block_modules={
        "attention_norm": "h.{}.ln_1",
        "attention.query": "h.{}.attn.c_attn",
        "attention.key": "h.{}.attn.c_attn",
        "attention.value": "h.{}.attn.c_attn",
        "attention.output": "h.{}.attn.c_proj",
        "feed_forward_norm": "h.{}.ln_2",
        "feed_forward.up": "h.{}.mlp.c_fc",
        "feed_forward.down": "h.{}.mlp.c_proj",
    },
    lm_head={"head": "lm_head"},
    config_keys={
        **_COMMON_KEYS,
        "embed_dim": "n_embd",
        "intermediate_size": "n_inner",
        "layers": "n_layer",
        "heads": "n_head",
        "positions": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
    },
    defaults={"tie_word_embeddings": True, "layer_norm_epsilon": 1e-5, "resid_pdrop": 0.1},
    supported={
        # These are three names for the GELU's tanh approximation.
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
)

_BERT = Family(
    architecture="bert",
    classes={
        "masked": "BertForMaskedLM",
        "causal": "BertLMHeadModel",
        "classifier": "BertForSequenceClassification",
        "tagger": "BertForTokenClassification",
    },
    base_prefix="bert.",
    stack_modules={
        "embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "segment_embedding": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
    },
    block_modules={
        "attention.query": "encoder.layer.{}.attention.self.query",
        "attention.key": "encoder.layer.{}.attention.self.key",
        "attention.value": "encoder.layer.{}.attention.self.value",
        "attention.output": "encoder.layer.{}.attention.output.dense",
        "attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "feed_forward.up": "encoder.layer.{}.intermediate.dense",
        "feed_forward.down": "encoder.layer.{}.output.dense",
        "feed_forward_norm": "encoder.layer.{}.output.LayerNorm",
    },
    lm_head={
        "before_head.0": "cls.predictions.transform.dense",
        "before_head.2": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "output_bias": "cls.predictions.bias",
    },
    config_keys={
        **_COMMON_KEYS,
        "positions": "max_position_embeddings",
        "segments": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
    },
    defaults={"tie_word_embeddings": True, "layer_norm_eps": 1e-12, "hidden_dropout_prob": 0.1},
    supported={"hidden_act": ("gelu",), "position_embedding_type": ("absolute",)},
    classifier_head={"dense": "bert.pooler.dense", "output": "classifier"},
)


def _roberta(class_prefix: str) -> Family:
    """RoBERTa has BERT's blocks and other heads. Its relatives differ only in their class names."""
    return dataclasses.replace(
        _BERT,
        classes={
            "masked": f"{class_prefix}ForMaskedLM",
            "causal": f"{class_prefix}ForCausalLM",
            "classifier": f"{class_prefix}ForSequenceClassification",
            "tagger": f"{class_prefix}ForTokenClassification",
        },
        base_prefix="roberta.",
        lm_head={
            "before_head.0": "lm_head.dense",
            "before_head.2": "lm_head.layer_norm",
            "head": "lm_head.decoder",
            "output_bias": "lm_head.bias",
        },
        classifier_head={"dense": "classifier.dense", "output": "classifier.out_proj"},
    )


_XLM = Family(
    architecture="xlm",
    classes={
        "masked": "XLMWithLMHeadModel",
        "causal": "XLMWithLMHeadModel",
        "classifier": "XLMForSequenceClassification",
        "tagger": "XLMForTokenClassification",
    },
    base_prefix="transformer.",
    stack_modules={
        "embedding": "embeddings",
        "position_embedding": "position_embeddings",
        "segment_embedding": "lang_embeddings",
        "norm": "layer_norm_emb",
    },
    block_modules={
        "attention.query": "attentions.{}.q_lin",
        "attention.key": "attentions.{}.k_lin",
        "attention.value": "attentions.{}.v_lin",
        "attention.output": "attentions.{}.out_lin",
        "attention_norm": "layer_norm1.{}",
        "feed_forward.up": "ffns.{}.lin1",
        "feed_forward.down": "ffns.{}.lin2",
        "feed_forward_norm": "layer_norm2.{}",
    },
    lm_head={"head": "pred_layer.proj", "output_bias": "pred_layer.proj.bias"},
    # There is no key for the feed-forward layer's width, which is always four times `emb_dim`.
    config_keys={
        "vocab_size": "vocab_size",
        "tied_embed": "tie_word_embeddings",
        "embed_dim": "emb_dim",
        "layers": "n_layers",
        "heads": "n_heads",
        "dropout": "dropout",
        "positions": "max_position_embeddings",
        "norm_eps": "layer_norm_eps",
    },
    defaults={"tie_word_embeddings": True, "layer_norm_eps": 1e-12, "dropout": 0.1},
    supported={"gelu_activation": (True,), "asm": (False,)},  # asm is an adaptive softmax.
    classifier_head={"output": "sequence_summary.summary"},
    pooling={"summary_type": "first", "summary_activation": None},
)

_DISTILBERT = Family(
    architecture="distilbert",
    classes={
        "masked": "DistilBertForMaskedLM",
        "classifier": "DistilBertForSequenceClassification",
        "tagger": "DistilBertForTokenClassification",
    },
    base_prefix="distilbert.",
    stack_modules={
        "embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "norm": "embeddings.LayerNorm",
    },
    block_modules={
        "attention.query": "transformer.layer.{}.attention.q_lin",
        "attention.key": "transformer.layer.{}.attention.k_lin",
        "attention.value": "transformer.layer.{}.attention.v_lin",
        "attention.output": "transformer.layer.{}.attention.out_lin",
        "attention_norm": "transformer.layer.{}.sa_layer_norm",
        "feed_forward.up": "transformer.layer.{}.ffn.lin1",
        "feed_forward.down": "transformer.layer.{}.ffn.lin2",
        "feed_forward_norm": "transformer.layer.{}.output_layer_norm",
    },
    lm_head={
        "before_head.0": "vocab_transform",
        "before_head.2": "vocab_layer_norm",
        "head": "vocab_projector",
        "output_bias": "vocab_projector.bias",
    },
    config_keys={
        **_COMMON_KEYS,
        "embed_dim": "dim",
        "intermediate_size": "hidden_dim",
        "layers": "n_layers",
        "heads": "n_heads",
        "positions": "max_position_embeddings",
        "dropout": "dropout",
    },
    defaults={"tie_word_embeddings": True, "dropout": 0.1},
    supported={"activation": ("gelu",)},
    classifier_head={"dense": "pre_classifier", "output": "classifier"},
)

_MODERNBERT = Family(
    architecture="modernbert",
    classes={
        "masked": "ModernBertForMaskedLM",
        "classifier": "ModernBertForSequenceClassification",
        "tagger": "ModernBertForTokenClassification",
    },
    base_prefix="model.",
    stack_modules={
        "embedding": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "norm": "final_norm",
    },
    block_modules={
        "attention_norm": "layers.{}.attn_norm",
        "attention.query": "layers.{}.attn.Wqkv",
        "attention.key": "layers.{}.attn.Wqkv",
        "attention.value": "layers.{}.attn.Wqkv",
        "attention.output": "layers.{}.attn.Wo",
        "feed_forward_norm": "layers.{}.mlp_norm",
        "feed_forward.gate": "layers.{}.mlp.Wi",
        "feed_forward.up": "layers.{}.mlp.Wi",
        "feed_forward.down": "layers.{}.mlp.Wo",
    },
    lm_head={
        "before_head.0": "head.dense",
        "before_head.2": "head.norm",
        "head": "decoder",
        "output_bias": "decoder.bias",
    },
    config_keys={**_COMMON_KEYS, "norm_eps": "norm_eps"},
    defaults={
        "tie_word_embeddings": True,
        "norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000,
        "local_rope_theta": 10_000,
    },
    supported={
        "hidden_activation": ("gelu",),
        "classifier_activation": ("gelu",),
        "decoder_bias": (True,),
        "norm_bias": (False,),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "classifier_bias": (False,),
    },
    classifier_head={"output": "classifier"},
    pooling={"classifier_pooling": "mean"},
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
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "eurobert": _EUROBERT,
    "xlm": _XLM,
}
