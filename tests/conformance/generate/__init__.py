"""Generators of the conformance vectors, one module for each family.

They only choose inputs. Every expected value is the output of an independent implementation
(an "oracle"). The order of random draws is part of what a seed means.
"""

import os

# Set before any oracle is imported: bitsandbytes would otherwise download and compile kernels.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TORCH_COMPILE_DISABLE"] = "1"
