"""Fine-tuning a trained model: --init, adapters, freezing, distillation and staged recipes."""
