"""The user's own function as a peer. It is called as `attention`, `paged_attention` or `sparse_attention` is."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tileattn_bench.bench.optional_peers import PeerUnsupported, require
from tileattn_bench.workload import Call, Workload


def bind_function(function: Callable[..., Any], work: Workload) -> Call:
    case = work.case
    arguments: dict[str, Any]
    shape = work.out_shape
    if case.top_k:
        arguments = {"q": work.q, "cache": work.cache, "slots": work.slots}
        shape = (case.batch * case.queries, *shape[2:])
    elif case.paged:
        arguments = {"q": work.q, "cache": work.cache, "block_table": work.block_table, "seq_lens": work.seq_lens}
    else:
        arguments = {"q": work.q, "k": work.k, "v": work.v}
    keywords = _keywords(inspect.signature(function), work, list(arguments))

    def attend(*inputs: Any) -> Tensor:
        try:
            out = function(*inputs, **keywords)
        except NotImplementedError as error:
            raise PeerUnsupported(str(error) or "it raised NotImplementedError") from error
        if not isinstance(out, Tensor) or out.shape != shape:
            name = "q's shape" + " with v's dim" * bool(case.v_dim)
            got = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(f"the result must be one tensor of {name}, {shape}, got {got}")
        require(case.kernel != "backward" or out.requires_grad, "an output that autograd can differentiate")
        return out

    return work.bind_sparse(attend, work.cache) if case.top_k else work.bind(attend, *arguments.values())


def _keywords(signature: inspect.Signature, work: Workload, positional: list[str]) -> dict[str, Any]:
    """Return those of the case's keywords that the function takes, so that it need not have all our options."""
    case = work.case
    options = work.options()
    offered = options | ({"max_seqlen_k": case.seq} if case.paged and not case.top_k else {})
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    keywords = {name: value for name, value in offered.items() if takes_any or name in signature.parameters}
    try:
        signature.bind(*positional, **keywords)
    except TypeError:
        raise PeerUnsupported(f"needs a function of ({', '.join(positional)})") from None
    needed = [name for name in ("window", "softcap") if getattr(case, name)] + sorted(options.keys() - case.options)
    for name in needed:
        require(name in keywords, f"the keyword {name}")
    return keywords
