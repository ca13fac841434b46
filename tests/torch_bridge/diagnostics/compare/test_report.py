"""The report as text, as HTML and as a script."""

import html.parser
import math
import runpy

import pytest
import torch
from torch import nn

import torch_bridge
from torch_bridge import Comparison, compare

aten = torch.ops.aten
HOSTILE = "<script>alert(1)</script>&amp;\"'''{0}\nraise SystemExit(7)\r\\"


class Cleaner(nn.Module):
    def forward(self, x):
        return x.nan_to_num().isposinf()


def faulty_report(name="clean", size=2):
    model = nn.Sequential()
    model.add_module(name, Cleaner())
    return compare(model, torch.full((size,), math.inf, dtype=torch.bfloat16))


def parse(page):
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(page)
    return tags, texts


def test_text_and_html_say_the_same():
    report = faulty_report()
    facts = [
        "aten.nan_to_num.default",
        "clean",
        report.first.source,
        "infinity: 2 of 2 elements differ",
        "3.3895314e+38 on the CPU, inf on the device",
        "torch_bridge.enable() fixes this op (nan_to_num)",
        "Ran on the host",
        "aten.isposinf.default",
    ]
    assert [fact for fact in facts if fact not in str(report)] == []
    assert set(facts) <= set(parse(report._repr_html_())[1])


def test_many_differences_are_cut_short(plant):
    plant(aten.tanh.default, lambda y: y + 1)
    report = compare(nn.Sequential(*(nn.Tanh() for _ in range(15))), torch.ones(2))
    assert len(report.differences) == 15
    assert str(report).endswith("and 4 more")


def test_users_text_stays_text_in_html():
    def program(x):
        if x.is_xla:
            raise ValueError("<img src=x>")

    for report, text in [
        (faulty_report(HOSTILE), HOSTILE),
        (compare(program, torch.ones(1)), "<img"),
    ]:
        tags, texts = parse(report._repr_html_())
        assert tags <= {"div", "p", "h4", "table", "tr", "td"}
        assert text in "".join(texts)


def test_in_a_process_without_torch_xla(tmp_path, run_python):
    """Another device needs no torch_xla. A script imports it, and a user's text stays text."""
    script = faulty_report(HOSTILE).write_script(tmp_path / "repro.py")
    assert "import torch_bridge" not in script.read_text()
    assert len(script.read_text().splitlines()) < 30
    program = """
        import runpy, sys, torch, torch_bridge

        comparison = torch_bridge.Comparison(device="cpu", backward=True)
        report = comparison.compare(torch.nn.Linear(4, 2), torch.ones(3, 4))
        assert report.ok and report.checked > 1, report
        assert "torch_xla" not in sys.modules
        runpy.run_path("repro.py")
    """
    assert "Mismatched elements: 2 / 2" in run_python(program, status=1).stderr


def assert_fails_until_fixed(script):
    with pytest.raises((AssertionError, RuntimeError)):
        runpy.run_path(str(script))
    with torch_bridge.enabled():
        runpy.run_path(str(script))


@pytest.mark.parametrize(("size", "files"), [(2, 1), (1000, 1), (2**20, 2)])
def test_the_script_holds_inputs_of_any_size(tmp_path, size, files):
    assert_fails_until_fixed(faulty_report(size=size).write_script(tmp_path / "repro.py"))
    assert len(list(tmp_path.iterdir())) == files


def test_the_script_for_an_exception(tmp_path):
    report = compare(torch.nan_to_num, torch.tensor(math.nan), -math.inf, math.inf, -math.inf)
    assert_fails_until_fixed(report.write_script(tmp_path / "repro.py"))


def test_the_script_for_an_op_that_keeps_notes(tmp_path):
    x = torch.tensor([[600, -480, 1, 2]], dtype=torch.float16)
    report = compare(nn.LayerNorm(4).half(), x)
    assert_fails_until_fixed(report.write_script(tmp_path / "repro.py"))


def test_the_script_for_a_backward_op(tmp_path, plant):
    plant(aten.tanh_backward.default, lambda y: y + 1)
    report = Comparison(backward=True).compare(torch.tanh, torch.ones(3, requires_grad=True))
    with pytest.raises(AssertionError, match="Mismatched elements: 3 / 3"):
        runpy.run_path(str(report.write_script(tmp_path / "repro.py")))


def test_there_is_no_script_without_a_difference(tmp_path):
    with pytest.raises(ValueError, match="no op differs"):
        compare(torch.sin, torch.ones(2)).write_script(tmp_path / "repro.py")
