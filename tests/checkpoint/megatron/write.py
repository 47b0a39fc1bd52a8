"""Writes the checkpoint beside it, and its logits, with megatron-core 0.16 on two CPU ranks.

torchrun --nproc-per-node 2 tests/checkpoint/megatron/write.py
"""

import argparse
import contextlib
import shutil
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

for name, stand_in in {"current_device": lambda: "cpu", "synchronize": lambda *_: None}.items():
    setattr(torch.cuda, name, stand_in)

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

HERE = Path("tests/checkpoint/megatron")  # Relative, since the checkpoint records it.
TOKENS = [5, 9, 60, 17, 4, 31, 8, 2]
SHAPE = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4}
SHAPE |= {"num_query_groups": 2, "kv_channels": 8, "normalization": "RMSNorm"}
ROPE = {"position_embedding_type": "rope", "rotary_base": 5000, "rope_scaling_factor": 4.0}

if __name__ == "__main__":  # Its writer spawns processes, which import this file.
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(2)
    tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
    config = TransformerConfig(
        **SHAPE,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        init_method_std=0.4,
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    torch.manual_seed(0)
    model = GPTModel(config, spec, 64, 128, parallel_output=False, rope_scaling=True, **ROPE).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
        ids = torch.tensor([TOKENS * 8])
        mask = torch.ones(64, 64).triu(1).bool()[None, None]
        logits = model(ids, torch.arange(64)[None], mask)[0, -8:]

    arguments = argparse.Namespace(
        **SHAPE, **ROPE, use_rope_scaling=True, max_position_embeddings=128
    )
    vars(arguments).update(swiglu=True, group_query_attention=True, norm_epsilon=1e-5)
    vars(arguments).update(untie_embeddings_and_output_weights=True, params_dtype=torch.float32)
    folder = HERE / "iter_0000010"
    if torch.distributed.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        save_file({"ids": ids[0], "logits": logits.contiguous()}, HERE / "logits.safetensors")
        (HERE / "latest_checkpointed_iteration.txt").write_text("10")
    torch.distributed.barrier()
    dist_checkpointing.save({"model": model.sharded_state_dict(), "args": arguments}, str(folder))
