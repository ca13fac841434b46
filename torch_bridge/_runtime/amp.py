"""torch's private API for mixed precision."""

import operator

# A GradScaler's scale as a tensor. Its `get_scale` would read it back.
scale_of = operator.attrgetter("_scale")
