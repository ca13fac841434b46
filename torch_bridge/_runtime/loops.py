"""An XLA `While` whose condition and body are traced from torch functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge._runtime import xla

Tensors = Sequence[torch.Tensor]


def while_loop(
    condition: Callable[..., torch.Tensor], body: Callable[..., Tensors], carried: Tensors
) -> list[torch.Tensor]:
    """Whatever else the two functions read, scalars included, is carried along unchanged."""
    xlac, builder = xla.torch_xla()._XLAC, xla.torch_xla().core.xla_builder
    stand_ins = [
        xla.upload(torch.ones(x.shape, dtype=x.dtype, device="cpu"), x.device) for x in carried
    ]
    state = list(carried)

    def traced(name: str, results: Tensors) -> Callable[..., list[Any]]:
        context = xlac.lowering.LoweringContext(name)
        context.build(list(results))
        places = {context.tensor_parameter_id(x): place for place, x in enumerate(stand_ins)}
        parameters = context.device_parameter_id_tensor_mapping()
        for number in sorted(parameters.keys() - places.keys()):
            places[number] = len(state)
            state.append(parameters[number])
        computation = builder.computation_from_module_proto(name, context.hlo())

        def call(*ops: Any) -> list[Any]:
            operands = [ops[places[number]] for number in range(len(parameters))]
            result = builder.Op.call(computation, operands, builder=ops[0].builder())
            return [result.get_tuple_element(i) for i in range(len(results))]

        return call

    with xla.lazily():
        updated = [new.to(old.dtype) for new, old in zip(body(*stand_ins), carried, strict=True)]
        step = traced("body", updated)
        goes_on = traced("condition", [condition(*stand_ins).reshape(())])
    loop = builder.create_builder("while_loop")
    initial = [
        builder.mkparam(loop, i, shape) for i, shape in enumerate(builder.tensor_shape(state))
    ]
    final = builder.Op.mkwhile(
        initial,
        lambda *ops: goes_on(*ops)[0],
        lambda *ops: builder.Op.tuple([*step(*ops), *ops[len(carried) :]]),
    )
    results = xlac._xla_user_computation("xla_ops::while", state, final.build("while_loop"))
    return results[: len(carried)]
