"""The name of `deep_gemm._C` up to DeepGEMM 2.1."""

from deep_gemm._C import *  # noqa: F403
from deep_gemm._C import init as init
