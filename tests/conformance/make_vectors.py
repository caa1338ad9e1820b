#!/usr/bin/env python3
"""Write quantization conformance vectors.

Usage: GGML_LIB=path/to/libggml-base.so make_vectors.py OUT_DIR SEED

SEED decides both values and shapes. README.md, beside this file, describes the output.

Needs: numpy ml_dtypes onnx onnxruntime torch torchao bitsandbytes gguf safetensors
"""

from generate.cli import main

if __name__ == "__main__":
    main()
