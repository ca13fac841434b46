"""The statements that random programs are made of.

`a`, `b` and `c` stand for live tensors, and `new` for a fresh name. `d` and `e` are dimensions,
`i` and `j` indices, `k` a length, `s` a Python number and `dtype` a dtype.
"""

import random
from typing import NamedTuple

DTYPES = {
    "float32": 8,
    "int64": 3,
    "float64": 1,
    "bfloat16": 1,
    "float16": 1,
    "int32": 1,
    "bool": 1,
}
SYNC = "sync()"


class Kind(NamedTuple):
    """`writes` is whether these statements change the elements of `a`."""

    weight: int
    templates: list[str]
    writes: bool = False


def _lines(text: str, prefix: str = "") -> list[str]:
    return [prefix + part.strip() for part in text.replace("\n", ";").split(";") if part.strip()]


VIEWS = """
    {a}[{i}]; {a}[{i}:]; {a}[:{j}]; {a}[..., {j}]; {a}[..., 1:]; {a}[..., ::2]; {a}[None]
    {a}.select({d}, {i}); {a}.narrow({d}, {i}, {k}); {a}.diagonal({i}); {a}.unfold({d}, 2, {k})
    {a}.split({k}, {d})[{i}]; {a}.chunk(2, {d})[{i}]; {a}.unbind({d})[{i}]
    {a}.t(); {a}.transpose({d}, {e}); {a}.movedim(0, -1); {a}.expand(2, *{a}.shape)
    {a}.unsqueeze({d}); {a}.squeeze(); {a}.view({k}, -1); {a}.view({dtype})
    {a}.detach(); {a}.data; copy.copy({a}.detach())
"""
VIEWS_OR_COPIES = """
    {a}.contiguous(); {a}.flatten(); {a}.ravel(); {a}.reshape(-1, {k}); {a}.to({dtype})
    {a}[..., :-1].contiguous(); {a}.mT.reshape(-1)
"""
RESULTS = """
    {a} + {b}; {a} * {b}; {a} * {b} - {c}; {a} + {s}; {a} * {s}; -{a}; {a}.abs(); {a}.relu()
    {a} < {b}; {a} @ {b}; torch.where({a} > 0, {b}, {c}); {a}.flip({d}); {a}[[{i}, {j}]]
    {a}.sum(); {a}.sum({d}); {a}.amin({d}); {a}.cumsum({d}); {a}.repeat(1, 1, {k})
    torch.cat([{a}, {b}, {c}]); torch.stack([{a}, {b}]); torch.full_like({a}, {s})
    {a}.clone(); copy.deepcopy({a}); {a}.cpu().clone().to(device)
"""
WRITES = """
    {a}.zero_(); {a}.fill_({s}); {a}.neg_(); {a}.relu_(); {a}.clamp_(-2, 1); {a}.triu_()
    {a}.add_({s}); {a}.mul_({s}); {a}.add_({b}, alpha=2); {a} -= {b}; {a}.mul_({b})
    {a}.addcmul_({b}, {c}); {a}.masked_fill_({b} < 0, {s}); torch._foreach_mul_([{a}], {s})
    {a}.copy_({b}); {a}.copy_({b}.cpu()); {a}.data.copy_({b}); {a}.data.mul_({s})
    {a}.detach().add_({s}); {a}[{i}] = {s}; {a}[{i}] = {b}; {a}[..., :{j}] = {b}
    {a}[[{i}]] = {b}; {a}[{a} < 0] = {s}; {a}[{i}] -= {s}; {a}[..., {j}] += {b}
    torch.neg({b}, out={a}); torch.add({b}, {s}, out={a}); torch.mul({b}, {c}, out={a})
    torch.sum({b}, {d}, out={a})
"""
CHANGES_OF_IDENTITY = """
    {a}.t_(); {a}.unsqueeze_({d}); {a}.data = {b}; {a}.data = {b}.clone(); del {a}
    {a}.requires_grad_(); {new} = {a}.detach().float().requires_grad_(); {a}.grad = None
"""
GRADIENTS = """
    {a}.sum().backward(retain_graph=True); ({a} * {b}).sum().backward(retain_graph=True)
    {new} = {a}.grad[...]; {a}.grad.mul_({s}); {a}.grad.zero_(); {a}.data.sub_({a}.grad)
"""
READS = "read.append({a}.cpu().clone()); read.append(torch.tensor({a}.sum().item()))"

KINDS = [
    Kind(9, _lines(VIEWS, "{new} = ")),
    Kind(3, _lines(VIEWS_OR_COPIES, "{new} = ")),
    Kind(8, _lines(RESULTS, "{new} = ")),
    Kind(14, _lines(WRITES), writes=True),
    Kind(2, _lines(CHANGES_OF_IDENTITY)),
    Kind(4, _lines(GRADIENTS)),
    Kind(4, _lines(READS)),
    Kind(4, [SYNC]),
]


def any_dtype(rng: random.Random) -> str:
    return f"torch.{rng.choices(list(DTYPES), list(DTYPES.values()))[0]}"


def operands(rng: random.Random, names: list[str]) -> dict[str, str]:
    """The latest tensors are likelier, so that views are taken of views, and written to."""
    return dict(zip("abc", rng.choices([*names, *names[-2:]], k=3), strict=True))


def options(rng: random.Random) -> dict[str, object]:
    places = dict(zip("deij", rng.choices([0, 0, 1, -1], k=4), strict=True))
    number = rng.choice([0, 1, -1, 2, 3, 0.5, -2.0, True])
    return {**places, "k": rng.randint(1, 3), "s": number, "dtype": any_dtype(rng)}
