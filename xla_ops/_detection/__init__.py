"""The ops of object detectors, with the results of torchvision on the CPU."""

# ruff: noqa: F401
from xla_ops._detection.aligning import Options, roi_align_backward
from xla_ops._detection.deformable import Geometry, deform_conv2d, deform_conv2d_backward
from xla_ops._detection.pasting import paste
from xla_ops._detection.pooling import roi_pool, roi_pool_backward
from xla_ops._detection.suppression import rounded_down, survivors
