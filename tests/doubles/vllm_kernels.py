"""A plugin that lets real vLLM run on a CPU. scripts/engines.sh installs it.

The makers' wheel on PyPI holds CUDA kernels only. With attention in plain torch and Triton's
interpreter, all else is vLLM's own: the server, scheduler, caches, model, sampler, grammar masks,
weight loading and adapters.
"""

import torch


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """Caches are [block, head, position in block, width]. A negative slot is padding."""
    real = (slot_mapping >= 0).nonzero().flatten()
    size = key_cache.shape[2]
    blocks, positions = slot_mapping[real] // size, slot_mapping[real] % size
    key_cache[blocks, :, positions] = key[real]
    value_cache[blocks, :, positions] = value[real]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **rest):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row], starts[row + 1]
        blocks = rest["block_table"][row, : -(-length // key_cache.shape[2])].long()
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            key,
            value,
            attn_mask=torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start),
            scale=rest["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def register():
    from vllm.v1.attention.backends.cpu_attn import ops

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
