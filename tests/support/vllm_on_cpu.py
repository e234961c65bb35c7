"""Lets vLLM's CUDA wheel run on a CPU with any backend. Name `Worker` as `worker_cls`, so that each worker imports it.

The scheduler, the cache manager and the GPU model runner are vLLM's own. Its Triton kernels run as ours do, in the
interpreter or the emulator.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

CAPABILITY = DeviceCapability(9, 0)


class Worker(CPUWorker):
    pass


def choose_backend(platform, selected_backend, attn_selector_config, num_heads=None):
    """The CPU platform ignores the backend that was asked for. This checks and takes it, as the CUDA platform does."""
    backend = selected_backend.get_class()
    if reasons := backend.validate_configuration(device_capability=CAPABILITY, **attn_selector_config._asdict()):
        raise ValueError(f"{selected_backend.name} declines: {reasons}")
    return ".".join(backend.full_cls_name())


def keep_scheduling(platform, config, adjust=CpuPlatform.check_and_update_config):
    """The CPU platform turns off chunked prefill and prefix caching for latent attention, which its backend lacks."""
    scheduler, cache = config.scheduler_config, config.cache_config
    wanted = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
    adjust(config)
    scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = wanted


CpuPlatform.check_and_update_config = classmethod(keep_scheduling)
CpuPlatform.get_attn_backend_cls = classmethod(choose_backend)

# Native code that only the CPU wheel has.
torch.ops._C.init_cpu_memory_env = lambda nodes: None
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
