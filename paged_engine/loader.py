"""Builds a runner from a checkpoint."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from paged_engine.checkpoint import Checkpoint
from paged_engine.config import ModelConfig
from paged_engine.core.errors import SetupError
from paged_engine.models.layers import Model, Workspace
from paged_engine.models.llama import Llama
from paged_engine.models.weights import LoadedWeights, Survey, Weights
from paged_engine.options import EngineOptions
from paged_engine.packed_weights import shared_matrices
from paged_engine.rope import rotation_table
from paged_engine.runner import ModelRunner
from paged_engine.weight_files import fingerprint
from paged_kernels.cpu.backend import CpuKernels
from paged_kernels.interface import Batch, Heads, Kernels, UnsupportedMachineError
from paged_kernels.quantization import SCHEME, quantize
from paged_kernels.reference import ReferenceKernels

FAMILIES: dict[str, Callable[[ModelConfig, Weights], Model]] = {"llama": Llama}


def load_runner(
    checkpoint: Checkpoint,
    options: EngineOptions,
    report: Callable[[str], None],
    kernels: Kernels | None = None,
) -> ModelRunner:
    """Load the weights, on the kernels that `options` names unless others are given."""
    if not checkpoint.tensors:
        raise ValueError("the checkpoint was opened without its weights")
    config = checkpoint.config
    kernels = kernels or _open_kernels(options, report)
    dtype = checkpoint.stored_dtype if options.dtype == "auto" else options.dtype
    auto_kv = options.kv_cache_dtype == "auto"
    kv_dtype = kernels.default_kv_dtype if auto_kv else getattr(torch, options.kv_cache_dtype)

    revision = {
        "weights": _fingerprint(checkpoint),
        "config": json.dumps(config.model_dump(exclude={"rope", "max_position_embeddings"})),
        "rope": json.dumps(config.rope.model_dump(exclude_defaults=True)),
        "tokenizer": checkpoint.tokenizer_fingerprint,
        "kernels": kernels.name,
        "kernel_version": kernels.version,
        "dtype": dtype,
        "quantization": SCHEME if options.quantization else "none",
        "kv_cache_dtype": str(kv_dtype).removeprefix("torch."),
        "block_size": str(options.block_size),
        "layout": kernels.layout,
    }

    report(f"Loading {config.num_hidden_layers} layers of {options.quantization or dtype} weights")
    # Torch's own threads spin after each operation, on cores that belong to the kernels or to another node.
    torch.set_num_threads(1)
    family = FAMILIES[config.model_type]
    survey = Survey(checkpoint.tensors, getattr(torch, dtype), options.quantization is not None, kernels)
    family(config, survey)
    if kernels.packed_layout is None:
        matrices = {name: pack() for name, pack in survey.packers.items()}
    else:
        sources = [revision[field] for field in ("weights", "config", "dtype", "quantization")]
        key = f"{sources} {kernels.packed_layout} {_packing_code()}"
        matrices = shared_matrices(
            key, survey.packers, report, partial(_check_unchanged, checkpoint, revision["weights"])
        )
    return ModelRunner(
        family(config, LoadedWeights(checkpoint.tensors, matrices)),
        _workspace(config, options, kernels),
        layers=config.num_hidden_layers,
        kv_dtype=kv_dtype,
        tokenizer_size=checkpoint.tokenizer_size,
        revision=revision,
        weight_bytes=sum(matrix.data.nbytes for matrix in matrices.values()),
    )


def _fingerprint(checkpoint: Checkpoint) -> str:
    return fingerprint({tensor.file for tensor in checkpoint.tensors.values()})


def _check_unchanged(checkpoint: Checkpoint, expected: str) -> None:
    if _fingerprint(checkpoint) != expected:
        raise SetupError(f"The weights in {checkpoint.folder} changed while they were read. Start again.")


def _packing_code() -> str:
    """Names the code that decides the packed bytes, apart from the back end's own."""
    sources = (Path(inspect.getfile(part)).read_bytes() for part in (quantize, Survey, shared_matrices))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def _open_kernels(options: EngineOptions, report: Callable[[str], None]) -> Kernels:
    if options.kernels == "reference":
        return ReferenceKernels()
    try:
        return CpuKernels(options.threads or len(os.sched_getaffinity(0)), report)
    except UnsupportedMachineError as error:
        raise SetupError(f"The CPU kernels cannot run: {error}. --kernels reference can, slowly.") from error


def _workspace(config: ModelConfig, options: EngineOptions, kernels: Kernels) -> Workspace:
    max_len = options.max_model_len or config.max_position_embeddings
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim, options.block_size)
    batch = Batch.allocate(
        max_tokens=options.max_num_batched_tokens,
        max_chunks=min(options.max_num_seqs, options.max_num_batched_tokens),
        max_blocks=-(-max_len // options.block_size),
    )
    rotations = torch.from_numpy(rotation_table(config.rope, config.head_dim, max_len))
    return Workspace(kernels, config, heads, batch, rotations)
