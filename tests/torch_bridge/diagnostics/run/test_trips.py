import torch
import torch_xla
from torch_xla.core import xla_model


@torch.library.custom_op("reported::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("reported::double_", mutates_args=["x"], device_types="cpu")
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_each_read_back_counts_once_on_its_line(report_of, device, tmp_path):
    def program():
        x = torch.ones(1).to(device)
        for _ in range(2):
            bool(x.sin())
        x.item()
        x.tolist()
        str(x)
        torch.zeros(1).copy_(x)
        xla_model.save([x, x], tmp_path / "saved")
        x.to(torch.float16)

    assert report_of(program)["Read-backs"] == [
        "7",
        "2x at <bool(x.sin())>; 2 ran a graph",
        "1x at <x.item()>",
        "1x at <x.tolist()>",
        "1x at <str(x)>",
        "1x at <torch.zeros(1).copy_(x)>",
        '1x at <xla_model.save([x, x], tmp_path / "saved")>',
    ]


def test_ops_on_the_host_are_not_read_backs(report_of, device):
    def program():
        x = torch.ones(3).to(device)
        torch.unique(x)
        twice(x)
        double_(x)

    report = report_of(program, only=None)
    assert report["Ops that ran on the host"][1:] == [
        "aten::_unique2, 1x, at <torch.unique(x)>",
        "reported::twice, 1x, at <twice(x)>",
        "reported::double_, 1x, at <double_(x)>",
    ]
    assert report["Read-backs"] == ["none"]


def test_only_fixes_that_change_a_call_are_listed(report_of, device):
    def program():
        torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2).to(device), [2, 1])
        torch_xla.sync()

    def handed_on():
        with torch.inference_mode():  # where the fix sees the CPU's calls too
            torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2), [2, 1])
        torch.ones(3).to(device) * torch.ones(3).to(device)

    only = ["pack_padded_sequence", "mul"]
    assert report_of(program, only)["Fixes used"] == ["pack_padded_sequence"]
    assert report_of(handed_on, only)["Fixes used"] == ["none"]
