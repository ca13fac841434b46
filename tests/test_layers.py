"""Imports run one way, and private API stays where it belongs."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each layer may import only from itself and from those after it.
LAYERS = [
    ["torch_bridge.__main__"],
    ["torch_bridge._cli"],
    ["torch_bridge._diagnostics"],
    ["torch_bridge._switch"],
    ["torch_bridge._fixes"],
    ["torch_bridge._dispatch", "torch_bridge.ops"],
    ["torch_bridge._graph"],
    ["torch_bridge._runtime"],
    ["stablehlo"],
    ["xla_ops"],
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("torch_bridge", "stablehlo", "xla_ops")
    for path in (ROOT / package).rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in FILES else node.module


IMPORTS = {module: set(imported_by(module)) for module in FILES}
OWN_IMPORTS = [(module, name) for module in FILES for name in IMPORTS[module] if name in FILES]


def place_of(module):
    """The number of its layer, and its part of that layer."""
    for number, layer in enumerate(LAYERS):
        for part in layer:
            if f"{module}.".startswith(f"{part}."):
                return number, part
    assert module == "torch_bridge", f"{module} is in no layer"
    return -1, module


def test_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_imports_go_down():
    for module, name in OWN_IMPORTS:
        (above, part), (below, other) = place_of(module), place_of(name)
        assert above < below or part == other, f"{module} imports {name}"
        if other == "torch_bridge._fixes":
            assert part in (other, "torch_bridge._switch"), f"{module} imports {name}"


def test_no_package_imports_a_private_module_of_another():
    for module, name in OWN_IMPORTS:
        same_package = module.partition(".")[0] == name.partition(".")[0]
        assert same_package or "._" not in name, f"{module} imports {name}"


def names_in(module):
    tree = ast.parse(FILES[module].read_text())
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return IMPORTS[module] | set(map(ast.unparse, attributes))


@pytest.mark.parametrize(
    ("names", "allowed_in"),
    [
        (r"torch\b", r"torch_bridge"),
        (r"torch(?!\.ops)(\.[a-z]\w*)*\._[A-Za-z]", r"torch_bridge\._runtime"),
        (r"torch_xla\b|.*\._XLAC", r"torch_bridge\._runtime"),
        (r"jax\._src|jaxlib", r"stablehlo\._jax_internals"),
    ],
)
def test_only_some_modules_may_use(names, allowed_in):
    users = {module for module in FILES if any(re.match(names, n) for n in names_in(module))}
    assert users
    assert {module for module in users if not re.match(allowed_in, module)} == set()


# What Python itself names with an underscore: the methods of named tuples, and the call stack.
PYTHONS_OWN = {"_replace", "_fields", "_asdict", "_getframe"}
PRIVATE_TARGET = re.compile(r"(torch|torch_xla|jax)?(\.\w+)*\._[A-Za-z][\w.]*")


def private_uses(source):
    """Private attributes that the module does not define itself, and dotted private names."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | PYTHONS_OWN
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.match(r"_[A-Za-z]", node.attr):
            is_op = re.fullmatch(r"aten|torch\.ops\.\w+", ast.unparse(node.value))
            if not (is_op or node.attr in own or ast.unparse(node.value) in ("self", "cls")):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and PRIVATE_TARGET.fullmatch(str(node.value)):
            yield node.value


def test_private_attributes_and_patch_targets_stay_in_the_runtime():
    allowed = re.compile(r"torch_bridge\._runtime|stablehlo\._jax_internals")
    uses = {module: list(private_uses(path.read_text())) for module, path in FILES.items()}
    assert {m: names for m, names in uses.items() if names and not allowed.match(m)} == {}


@pytest.mark.parametrize(
    "source",
    ["op._schema", "x.base()._values", 'fix.wrap("torch.nn.Module._apply")', 'f"{M}._xla_sync"'],
)
def test_a_private_use_is_seen(source):
    assert list(private_uses(source))


def test_only_one_module_reads_memory():
    assert [module for module in FILES if "ctypes" in IMPORTS[module]] == [
        "torch_bridge._runtime.nodes"
    ]


def test_tests_mirror_the_folders_of_the_bridge():
    for folder in {path.parent for path in (ROOT / "tests/torch_bridge").rglob("test_*.py")}:
        first, *rest = folder.relative_to(ROOT / "tests/torch_bridge").parts or [None]
        assert first is None or ROOT.joinpath("torch_bridge", f"_{first}", *rest).is_dir(), folder
