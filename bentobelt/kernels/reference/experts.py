"""Routing as it is defined. None of it reads from the device, so a graph can capture it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bentobelt.graph.nodes import Parameter, Route


def route(value: Route, logits: Tensor, parameters: Mapping[Parameter, Tensor]) -> Tensor:
    """[rows, each row's experts and then their weights], in float32."""
    router = value.router
    if router is None:
        numbers = torch.arange(value.experts, dtype=torch.float32, device=logits.device)
        return torch.cat([numbers, torch.ones_like(numbers)]).expand(len(logits), -1)
    scores = logits.float().softmax(1) if router.scoring == "softmax" else logits.float().sigmoid()
    for_choice = scores + parameters[router.choice_bias] if router.choice_bias else scores
    if router.top_groups < router.groups:
        grouped = for_choice.unflatten(1, (router.groups, -1))
        group_scores = grouped.topk(2).values.sum(2)
        is_left_out = torch.ones_like(group_scores, dtype=torch.bool)
        is_left_out.scatter_(1, group_scores.topk(router.top_groups).indices, False)
        for_choice = grouped.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
    chosen = for_choice.topk(router.top_k).indices
    weights = scores.gather(1, chosen)
    if router.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + router.eps)
    if router.expert_scales:
        weights = weights * parameters[router.expert_scales][chosen]
    return torch.cat([chosen.float(), weights * router.scale], 1)


def weighted_sum(results: Tensor, routing: Tensor) -> Tensor:
    _, weights = routing.chunk(2, 1)
    by_expert: Tensor = results.unflatten(1, (weights.shape[1], -1))
    return (by_expert * weights[..., None]).sum(1).to(results.dtype)
