"""Runs inside vLLM: its stock connector, less the pinned CUDA memory that a CPU build lacks."""

import os
from types import SimpleNamespace

import cpu_sampling  # noqa: F401 (extraction speculates too)
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
)


class CpuConnector(ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending):
        if not self._is_tp_rank_zero:
            return
        blocks = self._kv_cache[pending.block_ids]  # [blocks, layers, tokens of a block, H]
        states = blocks.transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)]
        try:
            save_file(
                {"hidden_states": states.contiguous(), "token_ids": pending.token_ids}, pending.filename
            )
        finally:
            os.close(self._lock_fds.pop(pending.req_id))
        self._req_copy_events[pending.req_id] = SimpleNamespace(query=lambda: True)
