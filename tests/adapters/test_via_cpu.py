"""exec_via_cpu and apply_."""

from math import nan

import pytest
import torch

from hetero import HeteroError, apply_, const, exec_via_cpu


def copy_partners(matrix, const_matrix, vector, const_vector, scalar):
    assert all(tensor.is_cpu for tensor in (matrix, const_matrix, vector, const_vector))
    matrix.copy_(const_matrix)
    vector.copy_(const_vector)
    return scalar


class CountingCopier:
    calls = 0

    def __call__(self, *args):
        self.calls += 1
        return copy_partners(*args)


def values(tensor):
    return tensor.cpu().tolist()


def test_the_makers_case(device):
    copier = CountingCopier()
    for function in (copy_partners, lambda *args: copy_partners(*args), copier):
        a, b = (torch.randn(10, 16).to(device) for _ in range(2))
        u, v = (torch.randint(1000, (10,)).to(device) for _ in range(2))
        expected = values(b), values(v)
        assert exec_via_cpu(function, a, const(b), u, const(v), 1.23456) == 1.23456
        assert (values(a), values(u)) == expected
    assert copier.calls == 1


def test_the_method_form_picks_one_element_of_each_row(device):
    matrix, columns = torch.randn(10, 16), torch.randint(16, (10,))
    picked = torch.zeros(10).to(device)
    places = torch.arange(10) * 16 + columns
    chosen = exec_via_cpu(torch.Tensor.take, const(matrix.to(device)), const(places.to(device)))
    exec_via_cpu(torch.Tensor.copy_, picked, chosen)
    assert values(picked) == matrix[torch.arange(10), columns].tolist()


def test_as_a_decorator_with_keywords_and_nested_arguments(device):
    class Filler:
        @exec_via_cpu
        def fill(self, tensors, *, function):
            """Fills them."""
            tensors["all"][0].copy_(function[0])

    x = torch.zeros(2).to(device)
    Filler().fill({"all": [x]}, function=const([torch.ones(2).to(device)]))
    assert values(x) == [1, 1] and Filler.fill.__doc__ == "Fills them."
    assert exec_via_cpu(lambda: 5) == 5


def test_cpu_tensors_and_other_arguments_pass_through_untouched():
    arguments = (torch.ones(1), [torch.ones(1)], object())
    received = exec_via_cpu(lambda *args: args, const(arguments[0]), *arguments[1:])
    assert all(got is given for got, given in zip(received, arguments, strict=True))


def test_a_const_tensor_is_not_copied_back(accelerator):
    x = torch.ones(2).to(accelerator)
    exec_via_cpu(torch.Tensor.zero_, const(x))
    assert values(x) == [1, 1]


def test_any_strides_and_a_view_that_is_only_read(device):
    x = torch.zeros(2, 4).to(device)
    exec_via_cpu(lambda part, _: part.copy_(torch.tensor([[1, 2], [3, 4]])), x.T[::2], x)
    assert values(x) == [[1, 0, 3, 0], [2, 0, 4, 0]]


def test_a_tensor_passed_twice_gets_one_copy(device):
    x = torch.ones(2).to(device)
    assert exec_via_cpu(lambda a, b, c: a.add_(1) is b.mul_(3) is c, const(x), x, x)
    assert values(x) == [6, 6]


def test_a_write_that_torch_does_not_see_is_copied_back(device):
    x = torch.zeros(2).to(device)
    exec_via_cpu(lambda tensor: tensor.numpy().fill(-0.0), x)
    assert x.cpu().signbit().all()


def test_nothing_is_copied_back_if_the_function_raises(accelerator):
    x = torch.ones(2).to(accelerator)
    with pytest.raises(ZeroDivisionError):
        exec_via_cpu(lambda tensor: (tensor.zero_(), 1 / 0), x)
    assert values(x) == [1, 1]


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (lambda x: x.requires_grad_(), torch.Tensor.zero_, "requires grad"),
        (lambda x: x.requires_grad_() * 1, torch.Tensor.zero_, "requires grad"),
        (lambda x: x, lambda x: x.resize_(5), r"changed its shape to \[5\]"),
        (lambda x: x[:1].expand(2), lambda x: x[0].zero_(), "expanded"),
    ],
)
def test_a_refused_write_leaves_every_argument_unchanged(accelerator, make, change, message):
    plain, special = torch.ones(2).to(accelerator), make(torch.ones(2).to(accelerator))
    with pytest.raises(HeteroError, match=message):
        exec_via_cpu(lambda a, b: (a.zero_(), change(b)), plain, special)
    assert values(plain) == values(special) == [1, 1]


def test_a_tensor_that_requires_grad_can_be_read_and_under_no_grad_written(device):
    x = torch.tensor([2.0, 3.0]).to(device).requires_grad_()
    exec_via_cpu(torch.dot, x, const(x)).backward()
    with torch.no_grad():
        exec_via_cpu(torch.Tensor.neg_, x)
    assert values(x.grad) == [4, 6] and values(x) == [-2, -3]


def test_apply_visits_rows_in_order_and_none_keeps_an_element(device):
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(device).T
    seen = []

    def negate_large(item):
        seen.append(item)
        return -item if item > 2 else None

    assert apply_(x, negate_large) is x
    assert seen == [1, 3, 2, 4] and values(x) == [[1, -3], [2, -4]]


@pytest.mark.parametrize(
    "original",
    [
        torch.tensor([2**62 + 1]),
        torch.tensor(1 + 2**-40, dtype=torch.float64),
        torch.tensor([1.5], dtype=torch.bfloat16),
        torch.empty(0, 4),
    ],
)
def test_apply_keeps_the_type_and_every_digit(device, original):
    x = apply_(original.to(device, copy=True), lambda item: -item)
    torch.testing.assert_close(x.cpu(), -original, atol=0, rtol=0)


def test_apply_changes_each_place_of_an_expanded_tensor_once(device):
    x = torch.tensor([1, 2]).to(device)
    apply_(x.expand(3, 2), lambda item: item + 1)
    assert values(x) == [2, 3]


@pytest.mark.parametrize("result", ["text", [1, 2], 257, nan, object()])
def test_apply_names_a_bad_result_and_changes_nothing(device, result):
    x = torch.tensor([1, 2], dtype=torch.uint8).to(device)
    with pytest.raises(HeteroError, match="uint8 element cannot hold"):
        apply_(x, lambda item: result if item == 2 else 9)
    assert values(x) == [1, 2]


def test_bad_arguments_are_named():
    x = torch.ones(1, requires_grad=True)
    with pytest.raises(HeteroError, match="requires grad"):
        apply_(x, abs)
    with pytest.raises(HeteroError, match="got a 'list'"):
        apply_([1], abs)
    with pytest.raises(HeteroError, match="type 'Tensor' to call"):
        exec_via_cpu(x, abs)
