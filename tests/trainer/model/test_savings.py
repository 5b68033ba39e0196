"""Three savings inside a pass, each against the plain computation."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import configure, make_groups, open_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from glassloop.trainer.loss import MinibatchLoss, loss_terms
from glassloop.trainer.model.activations import keeping_less
from glassloop.trainer.model.cpu_attention import RowAttention
from glassloop.trainer.model.head import ChunkedHead, HeadLoss
from glassloop.trainer.update import split_into_minibatches


@given(st.integers(1, 9), st.lists(st.integers(0, 9), max_size=4), st.sampled_from([1, 2, 4]))
def test_a_row_attends_as_under_a_mask(prompt, responses, kv_heads):
    sizes, rng = [prompt, *responses], torch.Generator().manual_seed(prompt)
    q, k, v, weights = (
        torch.randn(1, sum(sizes), heads, 8, dtype=torch.float64, generator=rng).transpose(1, 2)
        for heads in (4, kv_heads, kv_heads, 4)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    visible = torch.zeros(sum(sizes), sum(sizes), dtype=torch.bool)
    visible[:, :prompt] = True
    for start, end in pairwise(accumulate(sizes)):
        visible[start:end, start:end] = True
    plain = F.scaled_dot_product_attention(*inputs, visible.tril(), scale=0.7, enable_gqa=True)
    found = RowAttention.apply(*inputs, sizes, 0.7)
    torch.testing.assert_close(found, plain)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, weights) for x in (found, plain)))


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes[StorageWeakRef(result.untyped_storage())] = result.nbytes
        return result

    def alive(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "moe", "phi"])
def test_keeping_less_changes_no_gradient(models, kind):
    model, ids, gradients, kept = open_model(models(kind)), torch.arange(12)[None], [], []
    for context in (torch.enable_grad, keeping_less):
        with Allocations() as allocations, context():
            loss = model.base_model(ids, use_cache=False).last_hidden_state.sin().sum()
        kept.append(allocations.alive())
        gradients.append(torch.autograd.grad(loss, list(model.base_model.parameters())))
    assert all(map(torch.equal, *gradients))
    assert kept[1] <= kept[0] * (0.7 if kind == "llama" else 1)


@pytest.mark.parametrize("groups", [4, 40])
def test_the_loss_reads_each_token_a_few_times_however_large_the_batch(groups):
    config = configure("unset", "objective.entropy_coef=0.1")
    (samples,) = split_into_minibatches(make_groups([[1.0, -1.0, 0.5]] * groups), 1)
    loss = MinibatchLoss(loss_terms(config.objective), config, samples)
    losses, read = loss.for_micro_batch(samples, torch.device("cpu")), []

    def counted(outputs, *span):
        read.append(len(outputs["logprobs"]))
        return losses(outputs, *span)

    lengths = [len(sample.response_ids) for sample in samples]
    logits = torch.randn(sum(lengths), 9, requires_grad=True)
    ids = torch.arange(sum(lengths)) % 9
    head_loss = HeadLoss.of_samples(counted, lengths, tokenwise=True)
    _, value = ChunkedHead(None, None, 16)(logits, ids, loss=head_loss)
    assert sum(read) < 4 * sum(lengths)
    logp = logits.log_softmax(-1)
    columns = {"logprobs": logp[range(len(ids)), ids], "entropy": -(logp.exp() * logp).sum(-1)}
    plain = losses(columns)["loss"]
    torch.testing.assert_close(value, plain)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (value, plain)))
