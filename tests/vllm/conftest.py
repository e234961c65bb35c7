"""These tests need vLLM, and run only through scripts/test-vllm."""

import os

import pytest

if os.environ.get("TILEATTN_VLLM") != "1":
    collect_ignore_glob = ["*"]
else:
    os.environ |= {
        # Report no usage, and talk only over the loopback interface.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # Run on the CPU, in this process. With no visible GPU, vLLM keeps Triton although it finds no driver.
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.fixture(autouse=True)
def access_check():
    """Off, since vLLM's own kernels load through addresses that they read from tensors."""


@pytest.fixture
def steps(monkeypatch):
    """The (queries, keys) of each sequence, for each step that the backend is given."""
    from vllm.v1.worker.utils import AttentionGroup

    seen, build = [], AttentionGroup.build_metadata

    def noting(group, batch, *args, **kwargs):
        seen.append(list(zip(batch.query_start_loc.diff().tolist(), batch.seq_lens.tolist(), strict=True)))
        return build(group, batch, *args, **kwargs)

    monkeypatch.setattr(AttentionGroup, "build_metadata", noting)
    return seen
