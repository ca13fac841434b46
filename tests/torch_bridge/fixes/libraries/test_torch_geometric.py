"""`EdgeIndex` and `Index` on the device, beside the same on the CPU."""

import copy
import pickle

import pytest
import torch
import torch_xla
from torch.utils._pytree import tree_leaves

import torch_bridge

pytestmark = pytest.mark.slow
EDGES = [[3, 0, 3, 1, 2], [1, 2, 0, 1, 0]]


@pytest.fixture(scope="module")
def geometric():
    import torch_geometric

    return torch_geometric


def on(like, values):
    return torch.tensor(values).to(like.device)


def stepped(layer, edges):
    torch.manual_seed(0)
    x, layer = torch.randn(4, 3).to(edges.device).requires_grad_(), layer().to(edges.device)
    result = layer(x, edges)
    result.sin().sum().backward()
    return result, x.grad


def after_a_sync(edges):
    shifted = edges + 1
    torch_xla.sync()
    return shifted, edges


def shifted_in_place(edges, by):
    row = edges[0]
    edges += by
    return edges, row, edges.is_sorted


def written(edges):
    edges[0, 1:] = 0
    edges.masked_fill_(on(edges, [True, False, False, False, True]), 2)
    plain = on(edges, EDGES)
    plain[1] = edges[0]
    return edges, plain


PROGRAMS = {
    "moved": lambda edges, _: (edges, edges.cpu(), edges.int(), edges.float(), edges.tolist()),
    "rows": lambda edges, _: (edges[0], *edges, edges[:, 1:], edges.t(), edges.flip(0)),
    "copies": lambda edges, _: (edges.clone(), copy.deepcopy(edges)),
    "joined": lambda edges, _: (torch.cat([edges, edges], 1), torch.cat([edges, on(edges, EDGES)])),
    "chosen": lambda edges, _: (edges[:, edges[0] > 1], edges.index_select(1, on(edges, [2, 0]))),
    "as an index": lambda edges, _: on(edges, [5.0, 6, 7, 8])[edges[0]],
    "sorted": lambda edges, _: (edges.sort_by("row", stable=True), edges.get_csc(), edges.max()),
    "after a sync": lambda edges, _: after_a_sync(edges),
    "written": lambda edges, _: written(edges),
    "shifted by a number": lambda edges, _: shifted_in_place(edges, 1),
    "shifted by a tensor": lambda edges, _: shifted_in_place(edges, on(edges, [[1], [2]])),
    "gcn": lambda edges, nn: stepped(lambda: nn.GCNConv(3, 2), edges),
    "gat": lambda edges, nn: stepped(lambda: nn.GATConv(3, 2), edges),
    "sage": lambda edges, nn: stepped(lambda: nn.SAGEConv(3, 2), edges),
    "inference": torch.inference_mode()(lambda edges, _: on(edges, [5, 6, 7, 8])[edges.clone()[1]]),
}


def values(results):
    plain = (x.as_tensor() if hasattr(x, "as_tensor") else x for x in tree_leaves(results))
    return [x.cpu() if torch.is_tensor(x) else x for x in plain]


@pytest.mark.parametrize("name", PROGRAMS)
def test_gives_the_cpus_values(name, geometric, device, fixes):
    def run(where):
        edges = geometric.EdgeIndex(EDGES, sparse_size=(4, 4)).sort_by("col", stable=True).values
        return values(PROGRAMS[name](edges.to(where), geometric.nn))

    torch.testing.assert_close(run(device), run("cpu"))


def test_a_move_keeps_the_class_and_what_it_knows(geometric, device, fixes):
    edges = geometric.EdgeIndex(EDGES, sparse_size=(4, 4)).sort_by("col").values.to(device)
    assert (type(edges), type(edges[1])) == (geometric.EdgeIndex, geometric.Index)
    assert (edges.device, edges.sparse_size(), edges.sort_order) == (device, (4, 4), "col")


def test_the_cpu_is_left_as_it_was(geometric):
    def run():
        edges = pickle.loads(pickle.dumps(geometric.EdgeIndex(EDGES, sparse_size=(4, 4))))
        return repr([PROGRAMS[name](edges, geometric.nn) for name in ("rows", "chosen", "sage")])

    want, stock = run(), vars(geometric.EdgeIndex)["__torch_dispatch__"]
    with torch_bridge.enabled():
        assert run() == want
    assert vars(geometric.EdgeIndex)["__torch_dispatch__"] is stock
