"""The levels as the equation reads: one document at a time, with its own copy of the weights and plain autograd."""

import copy

import torch
import torch.nn.functional as F
from torch.func import functional_call

from nestling.models import GraftForCausalLM, NestlingForCausalLM


def naive_read(model, ids, sites):
    """The logits [T,V] of one document [T], and the final change at each of `sites`, which are (layer, matrix, level).

    The logits are differentiable with respect to the model's weights, to first order.
    """
    config = copy.deepcopy(model.config)
    if isinstance(model, GraftForCausalLM):
        static, name = model.variant(levels=()), "backbone.model.layers.{}.mlp.{}_proj.weight"
    else:
        config.levels, config.backend = (), "reference"
        static, name = NestlingForCausalLM(config).to(model.dtype), "layers.{}.mlp.{}.weight"
    trained, names = dict(model.named_parameters()), {site: name.format(*site) for site in sites}
    changes = {site: torch.zeros_like(trained[name]) for site, name in names.items()}
    sums = copy.deepcopy(changes)

    cache, logits, chunk = static.new_cache(1), [], model.config.levels[0] if sites else len(ids)
    for start in range(0, len(ids), chunk):
        end, weights = start + chunk, dict(trained)
        for site, name in names.items():
            weights[name] = weights[name] + changes[site]
        before = cache.copy().detach()
        logits.append(functional_call(static, weights, ids[None, start:end], {"cache": cache}).logits[0])
        if end >= len(ids):
            break
        own = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
        again = functional_call(static, own, ids[None, start:end], {"cache": before}).logits[0]
        F.cross_entropy(again, ids[start + 1 : end + 1], reduction="sum").backward()
        for site, name in names.items():
            sums[site] += own[name].grad
            length = model.config.levels[site[2]]
            if end % length == 0:
                changes[site] = _step(config, site[2], changes[site], sums[site] / length, trained[name].detach())
                sums[site].zero_()
    return torch.cat(logits), changes


def _step(config, level, change, gradient, weight):
    rate, decay = (x[level] if isinstance(x, tuple) else x for x in (config.level_rate, config.level_decay))
    if config.level_rank:
        width = weight.shape[1]
        basis = F.one_hot(torch.arange(width) % config.level_rank).T.to(weight.dtype)
        basis /= basis.sum(1).max().sqrt()
        direction = weight.norm() * gradient @ basis.T
        direction = direction / max(1, direction.norm()) @ basis
    else:
        direction = weight.norm() * gradient
        direction = direction / max(1, direction.norm())
    return (1 - decay) * change - rate * weight.norm() * direction
