"""torch's private API for telling how a call is being differentiated."""

import torch
from torch.autograd import forward_ad

in_func_transform = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0
