"""`to_torch` under PyTorch's autograd and `torch.func`."""

import pytest
import torch
from torch.testing import assert_close

import einloom as el
import einloom.nn.functional as F


def varying(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).requires_grad_()


def log_product(a, b):
    return (a[:, :, None] + b).logsumexp(1)


def test_derivatives_to_the_second_order():
    ours, operands = el.to_torch(log_product), (varying(3, 4), varying(4, 2))
    assert_close(ours(*operands), log_product(*operands))
    assert torch.autograd.gradcheck(ours, operands, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, operands)


def test_trees_numbers_and_integers():
    def function(parts, scale, *, rows, power):
        return {"picked": parts["x"][rows] ** power * scale, "best": (parts["x"].argmax(0), parts["y"]), "scale": scale}

    ours, parts, rows = el.to_torch(function), {"x": varying(4, 3), "y": varying(2)}, torch.tensor([3, 0, 3])
    for scale in (0.5, 2.0):
        found, wanted = (each(parts, scale, rows=rows, power=2) for each in (ours, function))
        assert_close(found, wanted)
        assert not found["best"][0].requires_grad and found["best"][1].data_ptr() != parts["y"].data_ptr()
        assert_close(*(torch.autograd.grad(each["picked"].sum(), parts["x"]) for each in (found, wanted)))
    with torch.no_grad():
        assert not ours(parts, 1.0, rows=rows, power=3)["picked"].requires_grad


def test_one_tensor_passed_twice():
    x = varying(3)
    assert_close(torch.autograd.grad(el.to_torch(lambda a, b: a * b * b)(x, x).sum(), x)[0], 3 * x * x)


def test_a_gradient_belongs_to_its_own_call():
    weight, calls = el.tensor([2.0]), el.zeros(())

    @el.to_torch
    def function(x):
        calls.add_(1)
        return F.dropout(x * weight, 0.5)

    x = torch.ones(200, requires_grad=True)
    first = function(x)
    weight.mul_(3)
    second = function(x)
    assert not torch.equal(first == 0, second == 0)
    for result in (first, second):
        assert_close(torch.autograd.grad(result.sum(), x)[0], result.detach())
    assert calls.item() == 2


def test_torch_func():
    a, b = varying(5, 3, 4).detach(), varying(4, 2).detach()

    def derivatives(function):
        def total(a, b):
            return function(a, b).square().sum()

        by_sample = torch.func.vmap(torch.func.grad(total, 1), (0, None))(a, b)
        of_batch = torch.func.grad(lambda a: torch.func.vmap(total, (0, None))(a, b).sum())(a)
        return by_sample, of_batch, torch.func.hessian(total, 1)(a[0], b)

    assert_close(derivatives(el.to_torch(log_product)), derivatives(log_product))


def test_inside_torch_compile():
    ours, a, b = el.to_torch(log_product), varying(3, 4), varying(4, 2)
    found = torch.compile(lambda a: ours(a * 2, b).sum(), backend="einloom")(a)
    assert_close(torch.autograd.grad(found, a), torch.autograd.grad(log_product(a * 2, b).sum(), a))


def test_bfloat16_and_strides():
    x = varying(4, 6).bfloat16().t()[::2]
    assert_close(el.to_torch(lambda x: x * 3)(x), x * 3)


def test_refusals():
    with pytest.raises(ValueError, match="cannot write to PyTorch's tensors"):
        el.to_torch(lambda x: x.add_(1))(torch.ones(2))
    with pytest.raises(TypeError, match="complex64"):
        el.to_torch(el.exp)(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(TypeError, match="device meta"):
        el.to_torch(el.exp)(torch.ones(2, device="meta"))
    x = torch.ones(2, requires_grad=True) * 2
    result = el.to_torch(el.exp)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
