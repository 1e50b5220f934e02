import torch

from monai_bundle.pretraining.least_squares import select_inputs


def sample_inputs(input_count):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(500, input_count, dtype=torch.float64, generator=generator)


def test_select_inputs_removes_duplicate_before_input_with_small_weight():
    inputs = sample_inputs(3)
    inputs[:, 1] = inputs[:, 0]
    targets = inputs @ torch.tensor([[5.0], [5.0], [1.0]]).double()
    is_kept = select_inputs(inputs, targets, torch.tensor([0, 0, 0]), [2])
    assert is_kept.tolist() in ([True, False, True], [False, True, True])


def test_select_inputs_keeps_count_of_each_label():
    inputs = sample_inputs(4)
    targets = inputs @ torch.tensor([[4.0], [3.0], [1.0], [2.0]]).double()
    is_kept = select_inputs(inputs, targets, torch.tensor([0, 0, 1, 1]), [1, 1])
    assert is_kept.tolist() == [True, False, False, True]
