"""Starting from a trained model: --init, adapters, freezing, distillation and recipes."""
