"""Which tensors hold a buffer that `sync()` is about to donate.

A buffer bears the id of one tensor, the last to claim it. If that tensor has been written in place,
`sync()` lets a result reuse the buffer, whoever else holds it.
"""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import torch

from torch_bridge._graph import wiring
from torch_bridge._runtime import nodes, storage, xla


class Holders(NamedTuple):
    """Those who hold a buffer that will be donated.

    Attributes:
        at_risk: Tensors that still need its values.
        stale: The buffers that only an alias of the written tensor holds, which does not.
        held: Every buffer that a tensor holds.
    """

    at_risk: list[torch.Tensor]
    stale: nodes.Addresses = np.empty(0, np.int64)
    held: nodes.Addresses = np.empty(0, np.int64)


def holders(device: torch.device) -> Holders:
    upload = wiring.upload_kind()
    if upload is None or not _passes_self_test(upload):
        return Holders(_at_risk_on_heap(device))
    ids, buffers, owners, by_node, overwritten = nodes.holdings(device, upload)
    is_stale = np.isin(ids, overwritten)
    # As `sync()` begins, each tensor that takes a buffer from a node claims it, oldest first.
    distinct, places = np.unique(buffers, return_inverse=True)
    claims = np.full_like(distinct, -1)
    np.maximum.at(claims, places[by_node], ids[by_node])
    is_donated = np.isin(np.where(claims[places] < 0, owners, claims[places]), overwritten)
    at_risk = ids[is_donated & ~is_stale]
    tensors = nodes.tensors_with(at_risk, device) if len(at_risk) else []
    return Holders(tensors, buffers[is_donated & is_stale], distinct)


def _at_risk_on_heap(device: torch.device) -> list[torch.Tensor]:
    """To ask about a tensor applies its aliases' writes, so none on the heap is left stale."""
    tensors = wiring.tensors_on_heap(device)
    overwritten = {storage.describe(x).alias_id for x in xla.pending(tensors)}
    if not overwritten:
        return []
    storage.wait_for_buffers()
    return [
        x
        for x, is_pending in zip(tensors, xla.are_pending(tensors), strict=True)
        if not (is_pending or storage.describe(x).is_on_host)
        and storage.owner_of_buffer(x) in overwritten
    ]


@functools.cache
def _passes_self_test(upload: int) -> bool:
    """Compare what we read of a few tensors with what torch_xla itself says of them."""
    device = xla.device_named("")
    with xla.lazily():
        owner = xla.fresh_node(xla.constant(False, device))
        claimant, result = storage.claimant(owner), xla.named("test", owner)
    storage.overwrites(result, owner)
    ids = [xla.creation_order(x) for x in (owner, claimant)]
    found = nodes.holdings(device, upload)
    ours = np.isin(found.ids, ids)
    read = [column[ours].tolist() for column in (found.owners, found.by_node)]
    if (
        read == [[storage.owner_of_buffer(owner)] * 2, [False, True]]
        and len(set(found.buffers[ours])) == 1
        and storage.describe(result).alias_id == ids[0]
        and ids[0] in found.overwritten
        and list(map(xla.creation_order, nodes.tensors_with(np.array(ids), device))) == ids
    ):
        return True
    warnings.warn(
        "torch_bridge cannot read the buffers of this torch_xla directly, as it failed a "
        "self-test. It looks for their holders on Python's heap, which makes each sync() slow.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False
