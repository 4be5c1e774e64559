"""Read and write checkpoints. safetensors, transformers and diffusers are imported only when needed."""
