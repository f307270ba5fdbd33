"""Another allowed choice passes; the same choice, spoiled, does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.findings import ParityStatus
from nightrig.parity.invariants import operator_of

MATRIX = torch.randn(5, 5, generator=torch.Generator().manual_seed(0))
TIED = torch.tensor([[2.0, 7, 2, 7, 1, 1], [3, 3, 3, 3, 9, 9]])


def svd(a):
    u, s, vh = linalg.svd(a)
    return -u, s, -vh


def eig(a):
    values, vectors = linalg.eig(a)
    return values.flip(-1), vectors.flip(-1) * 1j


def lu(a):
    p, lower, upper = linalg.lu(a * torch.tensor([1.0, 2, 4, 8, 16])[:, None])
    scale = p.T @ torch.tensor([1.0, 2, 4, 8, 16])
    return p, lower * scale / scale[:, None], upper / scale[:, None]


def from_the_end(function):
    """Resolves ties the other way."""

    def kernel(x, *args):
        values, indices = function(x.flip(-1), *args)
        return values, x.shape[-1] - 1 - indices

    return kernel


def pool(x, size):
    return F.max_pool1d(x, size, return_indices=True)


def lstsq(a, b):
    return linalg.pinv(a) @ b + torch.tensor([[1.0], [-1.0]]), torch.empty(0), torch.empty(0), torch.empty(0)


CASES = {
    "linalg.svd": (svd, linalg.svd, [MATRIX]),
    "linalg.eig": (eig, linalg.eig, [MATRIX]),
    "linalg.eigh": (lambda a: (linalg.eigh(a)[0], -linalg.eigh(a)[1]), linalg.eigh, [MATRIX + MATRIX.T]),
    "linalg.qr": (lambda a: tuple(-each for each in linalg.qr(a)), linalg.qr, [MATRIX]),
    "linalg.lu": (lu, linalg.lu, [MATRIX]),
    "linalg.lstsq": (
        lstsq,
        lambda a, b: linalg.lstsq(a, b, driver="gelsd"),
        [torch.ones(3, 2), MATRIX[:3, :1]],
    ),
    "sort": (from_the_end(torch.sort), torch.sort, [TIED]),
    "aten.topk.default": (from_the_end(torch.topk), torch.topk, [TIED, 3]),
    "aten.max.dim": (from_the_end(torch.max), torch.max, [TIED, 1]),
    "kthvalue": (from_the_end(torch.kthvalue), torch.kthvalue, [TIED, 1]),
    "max_pool1d": (lambda x, size: from_the_end(pool)(x, size), pool, [TIED, 6]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_free_choice(name):
    kernel, reference, args = CASES[name]

    def status(name, kernel):
        return check_call(Call(name, kernel, args, reference=reference), "cpu").status

    def spoiled(*given):
        outputs = list(kernel(*given))
        which = 0 if name == "linalg.lstsq" else 1
        outputs[which] = outputs[which] * 1.01 if outputs[which].dtype != torch.int64 else outputs[which] ^ 3
        return outputs

    assert status("an operator with one right result", kernel) is ParityStatus.WRONG
    assert status(name, kernel) is ParityStatus.PASSED
    assert status(name, spoiled) is ParityStatus.WRONG


def test_a_sort_may_not_repeat_an_index():
    call = Call("sort", lambda x: (x, torch.tensor([0, 0])), [torch.ones(2)], reference=torch.sort)
    assert check_call(call, "cpu").status is ParityStatus.WRONG


def test_a_stable_sort_has_no_choice():
    kernel = from_the_end(torch.sort)
    call = Call("sort", lambda x, stable: kernel(x), [TIED], {"stable": True}, reference=torch.sort)
    assert check_call(call, "cpu").status is ParityStatus.WRONG


def test_a_gradient_through_another_tie_is_not_comparable():
    call = Call("max", from_the_end(torch.max), [TIED.clone().requires_grad_(), 1], reference=torch.max)
    assert check_call(call, "cpu", backward=True).status is ParityStatus.INCOMPARABLE


@pytest.mark.parametrize(
    "name", ["aten._linalg_svd.default", "Torch.linalg.svd", "aten::linalg_svd", "linalg.svd"]
)
def test_each_spelling_names_the_operator(name):
    assert operator_of(name) == "linalg_svd"
