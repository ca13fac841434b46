"""Whatever a fix patches, CPU-only code does what it does without the fix."""

import concurrent.futures
import contextlib
import functools
import inspect
import multiprocessing
import pickle
import pkgutil
import sys
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_bridge
from cpu_only_cases import CASES, MODELS, NEED_A_DEVICE, plain
from fix_groups import each_fix, torch_fixes
from torch_bridge._dispatch.examples import edge_values
from torch_bridge._dispatch.patching import hooked
from torch_bridge._dispatch.stacks import Height
from torch_bridge._switch import all_fixes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

TARGETS = {patch.target for fix in torch_fixes().values() for patch in fix.patches}
STATEFUL = {n for n, fix in torch_fixes().items() if fix.while_on is not contextlib.nullcontext}
# What a library's fix patches in torch_xla, if an earlier test has imported the library.
FOR_LIBRARIES = {"torch_xla.distributed.parallel_loader.MpDeviceLoader.__iter__"}
# What `while_on` replaces, with no patch on record.
REPLACED = {"torch.Generator", "torch.xla"}
# What `while_on` adds.
ADDED = {"torch.Tensor.__copy__"}


def outcome(case, model=plain):
    """The results with their classes and dtypes, the CPU's random state, and the warnings."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = case(model())
    result = tree_map_only(torch.Tensor, lambda x: (type(x).__name__, x.dtype, x.tolist()), result)
    # torch gives some warnings once in a process, so only those that name us are sure to be new.
    ours = [str(w.message) for w in seen if "torch_bridge" in f"{w.filename}{w.message}"]
    return repr(result), torch.rand(()).item(), ours


def directly(cases):
    return {case.__name__: outcome(case) for case in cases}


def on_unusual_models(cases):
    cases = [case for case in cases if "net" in inspect.signature(case).parameters]
    return {(c.__name__, i): outcome(c, m) for c in cases for i, m in enumerate(MODELS[1:])}


def in_a_thread(cases):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(directly, cases).result()


def under_autocast(cases):
    with torch.autocast("cpu"), torch.autocast("xla"):
        return directly(cases)


def in_a_forked_child(cases):
    """torch itself refuses a backward pass there, so an error is an outcome too."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def attempt(case):
        try:
            return outcome(case)
        except RuntimeError as error:
            return str(error)

    def work():
        torch.set_num_threads(1)
        sender.send({case.__name__: attempt(case) for case in cases})

    child = context.Process(target=work)
    child.start()
    sender.close()
    try:
        assert receiver.poll(120), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()


@functools.cache
def on_stock(condition):
    return condition(CASES)


def test_every_patch_has_a_case():
    covered = {name for names in CASES.values() for name in names}
    assert covered | NEED_A_DEVICE == TARGETS | STATEFUL
    assert all(target.startswith("torch_xla.") for target in NEED_A_DEVICE)


def test_every_case_reaches_its_patches():
    for case, names in CASES.items():
        missed = TARGETS.intersection(names)

        def spy(target, stock, /, *args, missed=missed, **kwargs):
            missed.discard(target)
            return stock(*args, **kwargs)

        with contextlib.ExitStack() as hooks:
            for target in sorted(missed):
                hook = functools.partial(spy, target)
                hooks.enter_context(hooked(target, hook, Height.ABOVE_FIXES))
            case(plain())
        assert not missed, case.__name__


def names_in_torch():
    found = {}
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] in ("torch", "torch_xla", "_XLAC") and path not in REPLACED:
            for name, value in list(vars(module).items()):
                found[path, name] = value
                if issubclass(type(value), type) and f"{path}.{name}" not in REPLACED:
                    found |= {(f"{path}.{name}", k): v for k, v in vars(value).items()}
    return found


def test_nothing_is_replaced_off_the_record():
    with torch_bridge.enabled(strict=True):
        during = names_in_torch()
        names = TARGETS | REPLACED | ADDED | FOR_LIBRARIES
        on_record = {id(pkgutil.resolve_name(name)) for name in names}
    after = names_in_torch()
    changed = {key for key, x in during.items() if callable(x) and after.get(key) is not x}
    assert ("torch", "Generator") in changed
    assert {key for key in changed if id(during[key]) not in on_record} == set()


@pytest.mark.parametrize(
    "condition", [directly, on_unusual_models, in_a_thread, under_autocast, in_a_forked_child]
)
def test_the_outcome_is_stocks(condition):
    want = on_stock(condition)
    with torch_bridge.enabled(strict=condition is directly):
        assert condition(CASES) == want


@pytest.mark.parametrize(
    "name", [n for n, f in torch_fixes().items() if f.patches or n in STATEFUL]
)
def test_with_no_other_fix_on(name):
    own = {name, *(patch.target for patch in all_fixes()[name].patches)}
    cases = [case for case, names in CASES.items() if own.intersection(names)]
    want = {case.__name__: on_stock(directly)[case.__name__] for case in cases}
    with torch_bridge.enabled(only=name, skip=all_fixes().keys() - {name}):
        assert directly(cases) == want


def pickled(name):
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(pkgutil.resolve_name(name))


def survives_pickling(name):
    return (data := pickled(name)) and pickle.loads(data) is pkgutil.resolve_name(name)


def signature(name):
    with contextlib.suppress(ValueError):  # of a function in C++
        return inspect.signature(pkgutil.resolve_name(name))


def test_a_patched_name_keeps_its_signature_and_pickles_either_way():
    names = sorted(TARGETS | REPLACED)
    signatures = [signature(name) for name in sorted(TARGETS)]
    without = {name: data for name in names if (data := pickled(name))}
    with torch_bridge.enabled(strict=True):
        assert [signature(name) for name in sorted(TARGETS)] == signatures
        with_fixes = {name: pickle.dumps(pkgutil.resolve_name(name)) for name in without}
        for name, data in without.items():
            assert callable(pickle.loads(data))
            assert pickle.loads(with_fixes[name]) is pkgutil.resolve_name(name)
    for name, data in with_fixes.items():
        assert b"torch_bridge" not in data
        assert pickle.loads(data) is pkgutil.resolve_name(name)


@each_fix(fix for fix in all_fixes().values() if fix.library)
def test_a_fix_of_a_library(fix):
    """Its example is its case."""

    def seen():
        result = outcome(lambda _: fix.example(edge_values(fix.dtypes[0])))
        return result, [(signature(p.target), survives_pickling(p.target)) for p in fix.patches]

    want = seen()
    for others in (None, all_fixes().keys() - {fix.name}):
        with torch_bridge.enabled(skip=others):
            assert seen() == want


def test_a_warning_that_was_given_is_not_given_again():
    def warn():
        warnings.warn("once", stacklevel=1)

    with torch_bridge.enabled(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        torch.inference_mode()(warn)()
        for _ in range(2):
            with torch.inference_mode(), torch.random.fork_rng():
                torch.manual_seed(0)
                warn()
    assert len(seen) == 1


@pytest.mark.slow
def test_in_a_new_process_with_bfloat16_on_the_device_and_no_runtime(run_python, request):
    folders = [str(request.path.parent), str(request.config.rootpath / "tests/support")]
    program = f"""
        import sys
        sys.path += {folders!r}
        import torch_bridge, torch_xla
        from test_cpu_only import CASES, directly

        def run(cases):
            return directly(cases), torch_xla._XLAC._xla_runtime_is_initialized()

        def is_torch_xlas(case):
            return CASES[case][0].startswith("torch_xla._")

        for cases in [case for case in CASES if not is_torch_xlas(case)], CASES:
            want = run(cases)
            with torch_bridge.enabled():
                assert run(cases) == want
    """
    run_python(program, XLA_USE_BF16="1")
