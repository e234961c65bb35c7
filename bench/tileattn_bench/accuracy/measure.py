"""Runs one text through a model once for each cache format, and compares the predictions."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from tileattn.hf.layout import latent_dims
from tileattn_bench.accuracy.formats import ComparedFormat
from tileattn_bench.accuracy.recall import Question
from tileattn_bench.accuracy.simulated_cache import SimulatedCache, row_dims
from tileattn_bench.bench.roofs import bench_device
from tileattn_bench.output import progress

CHUNK = 128  # tokens per forward pass; the first chunk is the prompt that sets the K offset
BASELINE = "unquantised"


class Predictions(NamedTuple):
    """One entry for each token of the text."""

    kl: Tensor  # the KL divergence of the next-token distribution from the baseline's
    best: Tensor  # the likeliest next token
    log_prob: Tensor  # of the text's actual next token; the last entry is meaningless


def cache_keyword(model: Any) -> str:
    """Return the name of the model's cache argument.

    transformers renamed it, and older versions would silently ignore the new name.
    """
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Comparison:
    """The baseline is the model in `dtype` on transformers' own cache and attention.

    The cache formats run on our kernels in `kernel_dtype`, or if that is None through the reference quantisers.
    """

    def __init__(
        self, name: str, dtype: torch.dtype, formats: Mapping[str, ComparedFormat], kernel_dtype: torch.dtype | None
    ) -> None:
        self.formats = {BASELINE: ComparedFormat(dtype, whole_model=True), **formats}
        self.device = bench_device() if kernel_dtype else torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype, self.kernel_dtype = dtype, kernel_dtype
        # transformers' default attention ignores a softcap.
        capped = getattr(AutoConfig.from_pretrained(name).get_text_config(), "attn_logit_softcapping", None)
        load = functools.partial(AutoModelForCausalLM.from_pretrained, attn_implementation="eager" if capped else None)
        kinds = {cache_format.dtype for cache_format in self.formats.values() if cache_format.whole_model}
        self.models = {kind: load(name, dtype=kind).to(self.device) for kind in kinds}
        self.on_formats = self.models[dtype]
        if kernel_dtype:
            # A copy that shares the weights, and differs only in its attention.
            self.on_formats = copy.deepcopy(self.on_formats, {id(each): each for each in self.on_formats.parameters()})
            self.on_formats.set_attn_implementation("tileattn")
        self.layers: list[tuple[int, tuple[int, ...]]] = []  # as `bytes_per_token` takes them, from the last run

    def quality(self, text: list[int]) -> dict[str, dict[str, Any]]:
        runs = self._predict(text, "text")
        return {
            name: {
                "bytes_per_token": self.formats[name].bytes_per_token(self.layers),
                "kl": run.kl.mean().item(),
                "top1_agreement": (run.best == runs[BASELINE].best).double().mean().item(),
                "perplexity": run.log_prob[:-1].mean().neg().exp().item(),
            }
            for name, run in runs.items()
        }

    def recall(self, context: list[int], questions: list[Question]) -> dict[str, list[dict[str, Any]]]:
        """A fact is recalled if greedy decoding would give every token of its answer."""

        def judge(run: Predictions, question: Question) -> dict[str, Any]:
            before = slice(question.answer.start - 1, question.answer.stop - 1)
            return {
                "depth": question.depth,
                "recalled": run.best[before].tolist() == context[question.answer],
                "probability": run.log_prob[before].sum().exp().item(),
            }

        runs = self._predict(context, "recall")
        return {name: [judge(run, question) for question in questions] for name, run in runs.items()}

    @torch.no_grad()
    def _predict(self, text: list[int], title: str) -> dict[str, Predictions]:
        """Run all formats on one chunk before the next, so that only one chunk's logits are ever held."""
        tokens = torch.tensor(text, device=self.device)
        caches = {name: self._new_cache(cache_format) for name, cache_format in self.formats.items()}
        parts: dict[str, list[Predictions]] = {name: [] for name in self.formats}
        chunks = list(zip(tokens.split(CHUNK), tokens.roll(-1).split(CHUNK), strict=True))
        for chunk, following in progress(chunks, title):
            for name, cache_format in self.formats.items():
                model = self.models[cache_format.dtype] if cache_format.whole_model else self.on_formats
                logits = model(chunk[None], use_cache=True, **{cache_keyword(model): caches[name]}).logits[0]
                log_probs = logits.double().log_softmax(-1)
                if name == BASELINE:
                    baseline, weights = log_probs, log_probs.exp()
                kl = (weights * (baseline - log_probs)).masked_fill(weights == 0, 0).sum(-1)
                parts[name].append(Predictions(kl, logits.argmax(-1), log_probs.gather(1, following[:, None])[:, 0]))
        held = [layer for layer in caches[BASELINE].layers if getattr(layer, "keys", None) is not None]
        latent = latent_dims(self.on_formats.config)
        self.layers = [(layer.keys.shape[1], row_dims(layer.keys, layer.values, latent)) for layer in held]
        return {name: Predictions(*map(torch.cat, zip(*run, strict=True))) for name, run in parts.items()}

    def _new_cache(self, cache_format: ComparedFormat) -> Any:
        config = self.models[self.dtype].config
        if cache_format.whole_model:
            return DynamicCache(config=config)
        if not self.kernel_dtype:
            return SimulatedCache(config, cache_format)
        from tileattn_bench.accuracy.casting_cache import casting_cache

        return casting_cache(config, cache_format, self.kernel_dtype)
