"""A paged case's tensors. Every slot and table entry that no query may see is poison."""

import torch

import tileattn
import tileattn_ref
from support.calls import Call
from support.case import INT4
from support.layouts import LAYOUTS, memory, poisoned, token_scales
from support.mods import for_reference
from tileattn_ref.cache import slots_of
from tileattn_ref.quantizer import QMAX

BAD_PAGES = (2147480000, -1)


class PagedCall(Call):
    def __init__(self, case, device):
        super().__init__(case, device)
        self.function = "decode_step" if case.call == "step" else "paged_attention"
        self.seq_lens = self.indices(self.k_lens)
        self.new = {}
        if case.call == "step":
            self.new["k"] = self.tokens("new k", self.q_lens, case.kv_heads, case.sizes[1])
            self.new["v"] = None if case.latent else self.tokens("new v", self.q_lens, case.kv_heads, case.sizes[2])
        if case.latent and case.scale is None:
            self.options["scale"] = case.dim**-0.5
        if case.packed:
            self.options["cu_seqlens_q"] = self.starts(self.q_lens)
        if case.rotary_dim:
            self.options["rope"] = self._rope()
        if case.tree:
            self.options["tree_mask"] = self._trees()
        pages = self._deal_pages()
        self._allocate(pages)
        self._fill()

    def _first_seen(self, q_len, k_len):
        left = self.case.window[0]
        return k_len if q_len == 0 else 0 if left < 0 else max(0, k_len - q_len - left)

    def _deal_pages(self):
        """Shuffled, and never page 0, which is where a clamped or masked page id would lead."""
        size = self.case.page_size
        spans = [(self._first_seen(q, k) // size, -(-k // size) if q else 0) for q, k in self.case.lengths]
        count = sum(max(0, end - start) for start, end in spans) + 1
        free = (1 + torch.randperm(count, generator=self.generator("pages"), device=self.device)).tolist()
        columns = range(max(self.k_lens) // size + 2)
        rows = [[free.pop() if start <= i < end else BAD_PAGES[i % 2] for i in columns] for start, end in spans]
        self.block_table = self.indices(rows)
        return count + 1

    def _allocate(self, pages):
        case = self.case

        def lay_out(dim, dtype):
            shape = pages, case.page_size, case.kv_heads, dim // 2 if dtype == INT4 else dim
            return LAYOUTS[case.layout](lambda *s: poisoned(s, dtype, self.device), *shape)

        self.stores = lay_out(case.dim, case.stored[0])
        if case.latent:
            self.stores = self.stores[0], self.stores[0][..., : case.v_dim]
        elif case.v_dim or case.v_dtype:
            self.stores = self.stores[0], lay_out(case.v_dim or case.dim, case.stored[1])[1]
        self.form = {"rotate": case.rotate}
        for name, store, form, size in zip("kv", self.stores, case.scales, case.sizes[1:], strict=True):
            if case.latent and name == "v":
                self.form["v_scale"] = self.form.get("k_scale")
            elif store.dtype == INT4:
                self.form |= {name + "_scale": token_scales(store, case.layout), name + "_format": "int4"}
            elif store.dtype in QMAX:
                # Room for four to five standard deviations, and strided.
                fixed = torch.rand(2 * case.kv_heads, generator=self.generator(name + " scale"), device=self.device)
                fixed = (4 + fixed) * size / QMAX[store.dtype]
                forms = {"tensor": fixed[1], "head": fixed[::2]}
                self.form[name + "_scale"] = forms[form] if form in forms else token_scales(store, case.layout)
        if case.k_offset:
            self.form["k_offset"] = case.k_offset * self.normal("k_offset", case.kv_heads, case.dim).sign()
            self.form["k_offset"] *= torch.arange(case.dim, device=self.device) % 8 == 3
            if self.new:
                self.new["k"] += self.form["k_offset"]
        if case.latent:
            self.cache = tileattn.PagedKV.latent(self.stores[0], case.v_dim, kv_scale=self.form["v_scale"])
        else:
            self.cache = tileattn.PagedKV(*self.stores, **self.form)

    def _fill(self):
        case = self.case
        for i, (q_len, k_len) in enumerate(case.lengths):
            first = self._first_seen(q_len, k_len)
            positions = torch.arange(first, max(first, k_len - (q_len if self.new else 0)), device=self.device)
            k, v = self.normal(f"sequence {i}", 2, len(positions), case.kv_heads, case.dim)
            if case.v_dim:
                v = self.normal(f"values {i}", len(positions), case.kv_heads, case.v_dim)
            k, v = k * case.sizes[1] + self.form.get("k_offset", 0), v * case.sizes[2]
            slots = slots_of(self.block_table[i], positions, case.page_size)
            k, v = k.to(case.dtype), None if case.latent else v.to(case.dtype)
            tileattn_ref.append_kv(*self.stores, k, v, slots, **self.form)

    def _rope(self):
        case, count = self.case, max(self.k_lens) + 1
        angles = 3 * self.normal("angles", count, case.rotary_dim // 2)
        positions = None
        if case.own_positions:
            positions = torch.randint(count, self.q.shape[:2], generator=self.generator("turns"), device=self.device)
            positions = positions.to(case.index_dtype)
        return tileattn.Rope(angles.cos(), angles.sin(), case.interleaved, positions, case.rope_offset)

    def _trees(self):
        """Each token's parent is an earlier one. Columns past a sequence's queries are True, and must not count."""
        trees = []
        for i, q_len in enumerate(self.q_lens):
            tree = torch.eye(q_len, max(self.q_lens), dtype=torch.bool, device=self.device)
            draws = torch.rand(q_len, generator=self.generator(f"tree {i}"), device=self.device).tolist()
            for token in range(1, q_len):
                tree[token] |= tree[int(draws[token] ** 0.5 * token)]
            tree[:, q_len:] = True
            trees.append(tree)
        padding = trees[0].new_ones(self.case.padding, max(self.q_lens))
        return torch.cat([*trees, padding]) if self.case.packed else torch.stack(trees)

    def memory(self):
        """A copy of every byte in and around the cache."""
        scales = [self.form[name] for name in ("k_scale", "v_scale") if self.form.get(name) is not None]
        return torch.cat([memory(x) for x in (*self.stores, *scales)])

    def arguments(self):
        case = self.case
        tensors = {"q": self.q, "cache": self.cache, "block_table": self.block_table, "seq_lens": self.seq_lens}
        plan = {"config": case.config, "num_splits": case.num_splits, "batch_invariant": case.batch_invariant}
        hints = {"max_seqlen_k": case.hint} | ({"max_seqlen_q": case.hint} if case.packed else {})
        return tensors | self.new | self.options | plan | hints

    def kernel(self, function=None, **changes):
        with self.conditions():
            return self.named((function or getattr(tileattn, self.function))(**self.arguments() | changes))

    def reference(self, cast=lambda x: x):
        tensors = cast(self.q), *self.new.values(), *self.stores, self.block_table, self.seq_lens
        options = {name: for_reference(value) for name, value in self.options.items()}
        return self.named(getattr(tileattn_ref, self.function)(*tensors, **options, **self.form))


class SparseCall(PagedCall):
    """Each query lists random keys of its sequence, with repeats, and with padding anywhere."""

    def __init__(self, case, device):
        super().__init__(case, device)
        self.function = "sparse_attention"
        self.options = {name: self.options[name] for name in ("scale", "sinks", "return_lse") if name in self.options}
        self.slots = self.indices([-1] * case.top_k).repeat(len(self.q), 1)
        for i, rows in enumerate(self.slots[: sum(self.q_lens)].split(self.q_lens)):
            if k_len := self.k_lens[i]:
                draw = {"generator": self.generator(f"slots {i}"), "device": device}
                positions = torch.randint(-(k_len // 5), k_len, rows.shape, **draw)
                slots = slots_of(self.block_table[i], positions.clamp(min=0), case.page_size)
                rows.copy_(torch.where(positions < 0, positions, slots))

    def arguments(self):
        return {"q": self.q, "cache": self.cache, "slots": self.slots, "config": self.case.config} | self.options

    def reference(self, cast=lambda x: x):
        tensors = cast(self.q), *self.stores, self.slots
        return self.named(tileattn_ref.sparse_attention(*tensors, **self.options, **self.form))
