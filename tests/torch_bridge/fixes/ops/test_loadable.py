"""torch_xla loads what the installed JAX lowers. It matters most with the newest JAX.

That one makes parameters of constants over 1 KiB, and has opcodes that torch_xla lacks.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils._pytree import tree_leaves

import torch_bridge
from fix_groups import each_group
from stablehlo._tpu_check.catalog import examples
from torch_bridge._dispatch.examples import edge_values
from torch_bridge._runtime import xla

EXAMPLES = examples((512, 512), "float32")
ON_IMAGES = {
    "nearest": lambda x: F.interpolate(x, (300, 411)),
    "bilinear": lambda x: F.interpolate(x, (448, 640), mode="bilinear"),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, (7, 300)),
}
# Each has, or is built from, an opcode of its own in some release of XLA.
SPECIAL = {
    **{
        name: (getattr(jnp, name), getattr(torch, name))
        for name in "acos asin asinh atan atanh cosh exp2 expm1 log2 log10 sinh tan".split()  # noqa: SIM905
    },
    "acosh": (lambda x: jnp.acosh(x + 1), lambda x: (x + 1).acosh()),
    "erf": (jax.lax.erf, torch.erf),
    "erfc": (jax.lax.erfc, torch.erfc),
    "erfinv": (jax.lax.erf_inv, torch.erfinv),
    "gelu": (lambda x: jax.nn.gelu(x, approximate=False), F.gelu),
    "lgamma": (jax.lax.lgamma, torch.lgamma),
    "top_k": (lambda x: jax.lax.top_k(x, 3)[0], lambda x: x.topk(3).values),
}


def assert_loads(results):
    """Have torch_xla's XLA read the whole graph, which costs far less than compiling it."""
    tensors = xla.pending([x for x in tree_leaves(results) if getattr(x, "is_xla", False)])
    assert not tensors or "ENTRY" in torch_xla._XLAC._get_xla_tensors_hlo(tensors)


def assert_same_with_gradient(fn, reference, x, device):
    def run(fn, x):
        result = fn(x.requires_grad_())
        return result.detach(), *torch.autograd.grad(result, x, torch.ones_like(result))

    got = run(fn, x.to(device))
    torch_xla.sync()
    torch.testing.assert_close([part.cpu() for part in got], run(reference, x))


@pytest.mark.usefixtures("fixes")
@each_group
def test_every_fix_loads(group, device):
    for fix in group().values():
        dtype = torch.float32 if torch.float32 in fix.dtypes else fix.dtypes[0]
        assert_loads(fix.example(edge_values(dtype).to(device)))


@pytest.mark.parametrize("key", EXAMPLES)
def test_every_op_loads_at_a_large_size(key, device):
    example = EXAMPLES[key]
    tensors = [torch.from_numpy(x).to(device) for x in example.arrays()]
    assert_loads(torch_bridge.jax_op(lambda *arrays: example(*arrays))(*tensors))


@pytest.mark.usefixtures("fixes")
@pytest.mark.parametrize("name", ON_IMAGES)
def test_an_op_on_a_whole_image(name, device):
    x = torch.rand(1, 1, 224, 320, generator=torch.Generator().manual_seed(0))
    assert_same_with_gradient(ON_IMAGES[name], ON_IMAGES[name], x, device)


@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_function(name, device):
    fn, reference = SPECIAL[name]
    x = torch.linspace(0.1, 0.9, 8)
    assert_same_with_gradient(torch_bridge.jax_op(fn), reference, x, device)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_a_function_that_closes_over_a_large_array(array, device):
    weights = torch.linspace(-1, 1, 100_000)
    table = array(weights.numpy())
    op = torch_bridge.jax_op(lambda x: x * table + jax.jit(lambda x: x * table)(x))
    assert_same_with_gradient(op, lambda x: 2 * x * weights, weights.flip(0), device)


@pytest.mark.usefixtures("fixes")
def test_under_disable_jit(device):
    x = torch.linspace(1, 0, 35).view(5, 7)
    with jax.disable_jit():
        assert torch.equal(x.to(device).kthvalue(2).values.cpu(), x.kthvalue(2).values)
