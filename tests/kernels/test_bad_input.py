"""Bad input is named in a ValueError or TypeError, before any launch."""

import contextlib
import math

import pytest
import torch

import tileattn
from support.case import DENSE, FP16, INT8, MIXED, STEP, VARLEN
from support.judge import build
from tileattn import BackwardConfig, DecodeConfig, PagedKV, PrefillConfig, runtime
from tileattn.runtime import executors


@pytest.fixture(autouse=True)
def check_data(monkeypatch):
    monkeypatch.setenv("TILEATTN_CHECK", "1")


@contextlib.contextmanager
def refused(message):
    with runtime.record() as launches, pytest.raises((ValueError, TypeError), match=message):
        yield
    assert not launches


def with_entry(place, value):
    return lambda x: x.clone().index_put_(tuple(torch.tensor(i, device=x.device) for i in place), x.new_tensor(value))


# (the argument, what to make of it, the message)
OPTIONS = [
    ("q", lambda q: q.tolist(), "q must be a tensor, got list"),
    ("q", lambda q: q.double(), "q must have dtype .* got torch.float64"),
    ("q", lambda q: q[None, None], r"q must have shape \(.*heads, dim"),
    ("q", lambda q: q[..., :3, :], "multiple of the KV heads, got 3 and 2"),
    ("causal", "yes", "causal must be True or False"),
    ("scale", math.nan, "scale must be finite"),
    ("scale", torch.ones(2), "scale must be a number"),
    ("softcap", -1.0, "softcap must be finite and not negative"),
    ("window", 4, r"window must be \(left, right\)"),
    ("window", (-2, 0), "left must be at least -1, got -2"),
    ("window", (4.0, 0), "left must be an int"),
    ("sinks", lambda x: x[:3], r"sinks must have shape \(heads=4\), got \(3,\)"),
    ("sinks", lambda x: x.to("meta"), "sinks must be on .* got meta"),
    ("alibi_slopes", lambda x: x.expand(9, 4), r"alibi_slopes must have shape \(batch=., heads=4\)"),
    ("alibi_slopes", lambda x: x.requires_grad_(), "alibi_slopes gets no gradient"),
    ("config", {"block_m": 64}, "config must be a .*PrefillConfig, or None, got dict"),
]
KEYS = [
    ("k", lambda k: k.float(), "k must have dtype torch.float16, got torch.float32"),
    ("k", lambda k: k[..., :16], "k must have shape .*dim=32"),
    ("v", lambda v: v[..., 1:, :, :], "v must have shape"),
]
TRAINING = [
    ("q", lambda q: q[..., :20], "head dim of q must be a multiple of 8 from 16 to 512, got 20"),
    ("config", DecodeConfig(), "config must be a PrefillConfig"),
    ("backward_config", PrefillConfig(), "backward_config must be a BackwardConfig"),
]
PACKED = [
    ("cu_seqlens_q", lambda x: x.float(), "cu_seqlens_q must have dtype torch.int32 or torch.int64"),
    ("cu_seqlens_q", lambda x: x[:0], "length of cu_seqlens_q must be at least 1"),
    ("cu_seqlens_q", with_entry([0], 1), r"cu_seqlens_q\[0\] must be 0, got 1"),
    ("cu_seqlens_q", with_entry([2], 0), r"cu_seqlens_q\[2\] must be at least the offset before it"),
    ("cu_seqlens_q", with_entry([-1], 999), "at most the .* tokens given, got 999"),
    ("max_seqlen_q", -1, "max_seqlen_q must be at least 0"),
]
PAGED = [
    ("cache", lambda cache: cache.k, "cache must be a PagedKV, got Tensor"),
    ("block_table", lambda x: x[1:], r"block_table must have shape \(batch=., pages\)"),
    ("block_table", with_entry([0, 1], 10**6), r"block_table\[0, 1\] must be a page from 0 to .*, got 1000000"),
    ("block_table", with_entry([0, 0], -1), r"block_table\[0, 0\] must be a page"),
    ("seq_lens", lambda x: x.short(), "seq_lens must have dtype"),
    ("seq_lens", with_entry([1], -1), r"seq_lens\[1\] must be from 0"),
    ("seq_lens", with_entry([0], 10**6), "all that block_table holds, got 1000000"),
    ("max_seqlen_k", 1.5, "max_seqlen_k must be an int"),
    ("num_splits", 10**9, "num_splits must be an int from 0 to 1024"),
    ("batch_invariant", 1, "batch_invariant must be True or False"),
    ("config", BackwardConfig(), "config must be a DecodeConfig or PrefillConfig"),
    ("out", lambda q: q[1:], "out must have shape"),
    ("out", lambda q: q.float(), "out must have dtype"),
    ("out", lambda q: q[:1].expand_as(q), "out is written to"),
    ("out", lambda q: q.mT.contiguous().mT, "out must have stride 1"),
]
STEPS = [
    ("rope", tuple, "rope must be a Rope"),
    ("rope", lambda rope: rope._replace(sin=rope.sin[1:]), "rope.sin must have shape"),
    ("rope", lambda rope: tileattn.Rope(*[rope.cos.repeat(1, 4)] * 2), "from 1 to 16 columns"),
    ("rope", lambda rope: tileattn.Rope(rope.cos[:9], rope.sin[:9]), "at most the 9 rows of rope.cos, got 50"),
    ("rope", lambda rope: rope._replace(positions=rope.positions + 99), "rope.positions.* must be a row of rope.cos"),
    ("rope", lambda rope: rope._replace(positions=rope.positions[0]), "rope.positions must have shape"),
    ("block_table", torch.ones_like, "its own slot, got slot .* twice"),
]
OTHER_OFFSETS = [("cu_seqlens_k", lambda x: x[1:], "cu_seqlens_k must have shape")]
TABLE = [
    (DENSE, OPTIONS + KEYS + TRAINING),
    (VARLEN, OPTIONS + KEYS + TRAINING + PACKED + OTHER_OFFSETS),
    (MIXED, OPTIONS + PAGED + PACKED),
    (STEP.but(rotary_dim=16, own_positions=True), OPTIONS + KEYS + PAGED + STEPS),
]


@pytest.mark.parametrize(
    "case, name, change, message",
    [pytest.param(case, *row, id=f"{case.call}-{row[0]}-{i}") for case, rows in TABLE for i, row in enumerate(rows)],
)
def test_attention_functions(device, case, name, change, message):
    call = build(case.but(sinks=True, alibi="head"), device)
    bad = change(call.arguments().get(name, call.q)) if callable(change) else change
    with refused(message):
        call.kernel(**{name: bad})


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda k, scale: {"k": k[0]}, r"k must have shape \(pages, page_size, kv_heads, dim\)"),
        (lambda k, scale: {"k": k.long()}, "k must have dtype"),
        (lambda k, scale: {"k": k.half(), "v": k.float()}, "v must have dtype torch.float16"),
        (lambda k, scale: {"v": k[1:]}, "v must have shape"),
        (lambda k, scale: {"k": k[:, :0], "v": k[:, :0]}, "page_size must be at least 1"),
        (lambda k, scale: {"k": k[..., :8], "v": k[..., :8]}, "head dim"),
        (lambda k, scale: {"v": k.mT.contiguous().mT}, "v must have stride 1"),
        (lambda k, scale: {"v_scale": None}, "needs v_scale"),
        (lambda k, scale: {"k": k.half(), "v": k.half()}, "k_scale must be None unless"),
        (lambda k, scale: {"k_scale": 0.5}, "k_scale must be a tensor"),
        (lambda k, scale: {"k_scale": scale.half()}, "k_scale must have dtype torch.float32"),
        (lambda k, scale: {"k_scale": scale[0]}, r"k_scale must have one element, .* got \(4, 2\)"),
        (lambda k, scale: {"k_scale": scale[:1].expand_as(scale)}, "k_scale is written to"),
        (lambda k, scale: {"k_offset": scale}, r"k_offset must have shape \(kv_heads=2, dim=16\)"),
        (lambda k, scale: {"rotate": "hadamard"}, "rotate must be True or False"),
    ],
)
def test_caches(device, change, message):
    k, scale = torch.zeros(3, 4, 2, 16, dtype=INT8, device=device), torch.ones(3, 4, 2, device=device)
    with refused(message):
        PagedKV(**{"k": k, "v": k, "k_scale": scale, "v_scale": scale} | change(k, scale))


@pytest.mark.parametrize(
    "shape, dtype, message",
    [
        ((0, 16, 2, 64), FP16, "num_pages must be at least 1"),
        ((4, 16.0, 2, 64), FP16, "page_size must be an int"),
        ((4, 16, 2, 520), FP16, "head dim"),
        ((4, 16, 2, 64), "fp7", "dtype must be one of"),
        ((10**9, 10**6, 8, 128), FP16, r"at most 2\*\*40 elements"),
    ],
)
def test_allocate(device, shape, dtype, message):
    with refused(message):
        PagedKV.allocate(*shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    "slots, message",
    [([0, 12], r"slots\[1\] must be below the cache's 12 slots"), ([5, 5], "slot 5 twice"), ([1], "tokens=2")],
)
def test_append(device, slots, message):
    cache = PagedKV.allocate(3, 4, 2, 16, dtype=INT8, device=device)
    k = torch.ones(2, 2, 16, device=device)
    with refused(message):
        tileattn.append_kv(cache, k, k, torch.tensor(slots, device=device))


@pytest.mark.parametrize(
    "states, message",
    [
        (lambda out, lse: ([], []), "at least one"),
        (lambda out, lse: ([out, out], [lse]), r"lses \(states, ...\)"),
        (lambda out, lse: ([out, out[1:]], [lse, lse]), r"outs\[1\] must have shape"),
        (lambda out, lse: ([out, out.float()], [lse, lse]), r"outs\[1\] must have dtype"),
        (lambda out, lse: ([out], [lse.half()]), r"lses\[0\] must have dtype torch.float32"),
    ],
)
def test_merge(device, states, message):
    with refused(message):
        tileattn.merge_states(
            *states(torch.zeros(3, 2, 16, dtype=FP16, device=device), torch.zeros(3, 2, device=device))
        )


@pytest.mark.parametrize("setting", [{"block_m": 48}, {"num_warps": 3}, {"num_stages": 0}, {"tma": 1}], ids=str)
def test_configs(setting):
    with refused(f"{next(iter(setting))} must be"):
        PrefillConfig(**setting)


def test_cpu_tensors_without_the_interpreter(monkeypatch):
    monkeypatch.setattr(executors, "_modes", [{"cuda": executors.Cuda()}])
    with refused("TRITON_INTERPRET=1"):
        tileattn.attention(*torch.zeros(3, 1, 4, 2, 16))


def test_an_absurd_number_of_keys():
    q = torch.empty(1, 1, 1, 16, device="meta")
    with refused("number of keys"):
        tileattn.attention(q, *[q.expand(1, 2**31, 1, 16)] * 2)
