"""GGUF files as models, with their own tokenizers. On a CPU the weights stay where they lie."""
