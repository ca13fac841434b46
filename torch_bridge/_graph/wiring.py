"""A digest of how a lazy graph is wired.

torch_xla finds a compiled program by a hash of the graph's ops and shapes, and of the order in
which it first meets each buffer. That leaves out which node feeds which, so `cat([p, q, p])` and
`cat([p, q, q])` share a program.
"""

import functools
import gc
import hashlib
import re
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from torch_bridge._graph.splice import is_on_xla
from torch_bridge._runtime import nodes, xla
from torch_bridge._runtime.dispatcher import clone_unseen, is_functional

# The hash says all there is of a graph that has a single upload, or uses nothing twice.
UNAMBIGUOUS = ""


def digest_of(tensors: Sequence[torch.Tensor]) -> str | None:
    """For the graph that computes these XLA tensors, or None if they are all computed."""
    distinct = {xla.creation_order(x): (x, xla.node_of(x)) for x in tensors}
    with_node = {key: pair for key, pair in distinct.items() if pair[1]}
    is_result = np.array(xla.are_pending([x for x, _ in with_node.values()]), bool)
    if (len(with_node) == 1 and not any(is_result)) or not with_node:
        return None
    if upload_kind() is None:
        return _digest_of_text([x for x, _ in with_node.values()]) if any(is_result) else None
    if not all(is_result):  # torch_xla also gives a clone of an upload a buffer of its own
        unsynced = nodes.unsynced(tensors[0].device)
        is_result |= np.isin(list(with_node), unsynced.ids[unsynced.is_cloned])
    return _digest_of_nodes(np.array([node for _, node in with_node.values()])[is_result])


def digest_of_live(device: torch.device) -> tuple[str | None, bool]:
    """For what `sync()` would compute now, if anything, and whether it may overwrite a tensor."""
    upload = upload_kind()
    if upload is None:
        return digest_of(tensors_on_heap(device)), True
    _, roots, is_cloned, may_overwrite = nodes.unsynced(device)
    return _digest_of_nodes(roots[is_cloned | (nodes.kinds(roots) != upload)]), may_overwrite


def _digest_of_nodes(roots: nodes.Addresses) -> str | None:
    if not len(roots):
        return None
    graph = nodes.post_order(roots)
    if np.count_nonzero(nodes.kinds(graph) == upload_kind()) < 2:
        return UNAMBIGUOUS
    counts, used = nodes.edges(graph, roots)
    if len(used) == len(counts):
        return UNAMBIGUOUS
    return _hashed(np.concatenate([[len(counts)], counts, used]).astype(np.int32).tobytes())


def _digest_of_text(tensors: list[torch.Tensor]) -> str:
    return _hashed(xla.graph_text(tensors).encode())


def _hashed(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def tensors_on_heap(device: torch.device) -> list[torch.Tensor]:
    """It misses a tensor that only C++ holds, such as one saved for a backward pass to come."""
    plain = (torch.Tensor, torch.nn.Parameter)
    found = [x for x in gc.get_objects() if type(x) in plain and is_on_xla(x)]
    if not xla.flag_is_set("XLA_DISABLE_FUNCTIONALIZATION"):
        # A wrapper frees its contents as it catches up with an alias, even if Python holds them.
        found = list(filter(is_functional, found))
    found += [x.grad for x in found if x.is_leaf and x.grad is not None]
    return sorted((x for x in found if x.device == device), key=xla.creation_order)


@functools.cache
def upload_kind() -> int | None:
    """The number by which nodes name an upload, or None if we cannot read this build's nodes."""
    try:
        if nodes.is_known_build():
            return _self_test()
        reason = "it is not one of the published builds of 2.9.0"
    except (AssertionError, AttributeError, IndexError, OSError, ValueError) as error:
        reason = f"it failed a self-test ({error!r})"
    warnings.warn(
        f"torch_bridge cannot read the graphs of this torch and torch_xla directly, as {reason}. "
        "It tells graphs apart by their text, which makes each sync() and read-back slow.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _self_test() -> int:
    """Read a small graph, and compare every field with what torch_xla itself says of it."""
    device = xla.device_named("")
    with xla.lazily():
        p, q = (xla.fresh_node(xla.constant(False, device)) for _ in range(2))
        made = [xla.named("test", p, q, q, p), clone_unseen(q)]
    unsynced = nodes.unsynced(device)
    ours = np.isin(unsynced.ids, [xla.creation_order(x) for x in (p, q, *made)])
    roots = [xla.node_of(x) for x in made]
    if unsynced.nodes[ours].tolist() != roots or unsynced.is_cloned[ours].tolist() != [False, True]:
        raise AssertionError("tensors have other fields")
    operands = [int(place) for place in re.findall(r"%(\d+)[,)]", xla.graph_text(made[:1]))]
    counts, used = nodes.edges(nodes.post_order(np.array(roots[:1])), np.array(roots[:1]))
    computed, upload, other_upload = nodes.kinds(np.array([*roots, xla.node_of(p)]))
    if (counts.tolist(), used.tolist()) != ([0, 0, 4], [*operands, 2]):
        raise AssertionError("nodes have other edges")
    if not computed != upload == other_upload:
        raise AssertionError("nodes have other kinds")
    return int(upload)
