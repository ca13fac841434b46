"""What `stablehlo` and `torch_bridge` need beyond the public functions.

This is not public API: any name here may change in any release.
"""

# ruff: noqa: F401
from xla_ops import _counting as counting
from xla_ops import _detection as detection
from xla_ops import _distributions as distributions
from xla_ops import _draw_gradients as draw_gradients
from xla_ops import _draws as draws
from xla_ops import _filters as filters
from xla_ops import _gradients as gradients
from xla_ops import _linalg as linalg
from xla_ops import _normalization as normalization
from xla_ops import _optimizers as optimizers
from xla_ops import _quantization as quantization
from xla_ops import _special as special
from xla_ops import _spectra as spectra
from xla_ops import _triangles as triangles
from xla_ops._activations import gelu_slope
from xla_ops._ctc import Paths
from xla_ops._division import fmod
from xla_ops._embedding import Bags, Mode, bags_backward, reduce_bags
from xla_ops._grouped import grouped_product
from xla_ops._jagged.checks import check_lengths, check_offsets, check_shapes
from xla_ops._jagged.rows import Rows
from xla_ops._jagged.segments import offsets_of, segment_reduce, segment_reduce_backward
from xla_ops._jit import inlining
from xla_ops._listing import array_functions
from xla_ops._losses import Reduction, reduce_losses, weighted_nll_loss
from xla_ops._norms import cdist_backward, general_cdist, general_norm, pair_numbers
from xla_ops._pooling import Windows, unpool
from xla_ops._promotion import accumulator, is_exact, widen
from xla_ops._resizing import Step, resize, resize_backward
from xla_ops._scans import cumprod_backward
from xla_ops._scatter import is_dense, overwrite
from xla_ops._spans import span, span_of_zeros
from xla_ops._unfolding import col2im, fold, im2col, unfold
