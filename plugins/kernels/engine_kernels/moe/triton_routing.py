"""Routing: from the router's logits to each token's experts, and to each expert's queue of tokens.

A token has `slots` experts, the shared one last. A pair is one token with one of them: token × slots + slot.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import softplus, sum_partials

_INFINITY = tl.constexpr(float("inf"))
_NO_EXPERT = tl.constexpr(2**30)
_TAKEN = tl.constexpr(-(2**31) + 1)


@triton.jit
def _keep_best_groups(ranking: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """ranking [groups, members], with -inf outside the groups whose two best experts have the highest sums."""
    groups = tl.arange(0, ranking.shape[0])
    members = tl.arange(0, ranking.shape[1])[None, :]
    best = tl.max(ranking, 1)
    best_member = tl.min(tl.where(ranking == best[:, None], members, _NO_EXPERT), 1)
    score = best + tl.max(tl.where(members == best_member[:, None], -_INFINITY, ranking), 1)
    tied = (score[None, :] == score[:, None]) & (groups[None, :] < groups[:, None])
    ahead = (score[None, :] > score[:, None]) | tied
    return tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS, ranking, -_INFINITY)


@triton.jit
def _top_k(
    scores: tl.tensor, bias: tl.tensor, experts: tl.tensor, exists: tl.tensor, ROUTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The best experts and their scores, both [slot_block], from scores [groups, members]. The shared one follows."""
    ranking = scores if bias is None else scores + tl.load(bias + experts, exists, 0)
    # A token that is NaN must still name experts that exist.
    ranking = tl.where(exists, tl.where(ranking == ranking, ranking, -1e30), -_INFINITY)
    if ROUTER.top_groups < ROUTER.groups:
        ranking = _keep_best_groups(ranking, ROUTER.top_groups)

    SIZE: tl.constexpr = ROUTER.group_block * ROUTER.member_block
    experts = tl.reshape(tl.where(exists, experts, _NO_EXPERT), SIZE)
    scores = tl.reshape(scores, SIZE)
    # Integers in the same order as the floats, which reduce faster across a wave.
    keys = tl.reshape(ranking, SIZE).to(tl.int32, bitcast=True)
    keys ^= keys >> 31 & 0x7FFFFFFF
    slots = tl.arange(0, ROUTER.slot_block)
    ids = tl.full(slots.shape, ROUTER.groups * ROUTER.members, tl.int32)
    weights = tl.zeros(slots.shape, tl.float32)
    for slot in tl.static_range(ROUTER.top_k):
        expert = tl.min(tl.where(keys == tl.max(keys), experts, _NO_EXPERT))
        score = tl.max(tl.where(experts == expert, scores.to(tl.int32, bitcast=True), _TAKEN))
        ids = tl.where(slots == slot, expert, ids)
        weights = tl.where(slots == slot, score.to(tl.float32, bitcast=True), weights)
        keys = tl.where(experts == expert, _TAKEN, keys)
    return ids, weights


@triton.jit
def _merge_repeats(ids: tl.tensor, weights: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives an expert that a token names twice to the first of those slots. A queue has one place for each token."""
    slots = tl.arange(0, ids.shape[0])
    same = ids[:, None] == ids[None, :]
    is_first = tl.min(tl.where(same, slots[None, :], _NO_EXPERT), 1) == slots
    return tl.where(is_first, ids, -1), tl.sum(tl.where(same, weights[None, :], 0), 1)


@triton.jit
def _select_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    given: tl.tensor,
    is_padding: tl.tensor,
    ROUTER: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One token's expert ids and routing weights, both [slot_block], from logits [SPLIT_K, ROUTER.width].

    The ids count from this rank's first expert. They are -1 for another rank's experts, and for a padding token.
    With hash routing, `given` points to the token's experts.
    """
    groups = tl.arange(0, ROUTER.group_block)[:, None]
    members = tl.arange(0, ROUTER.member_block)[None, :]
    exists = (groups < ROUTER.groups) & (members < ROUTER.members)
    experts = groups * ROUTER.members + members
    scores = tl.where(exists, sum_partials(logits + experts, exists, ROUTER.width, SPLIT_K), -_INFINITY)
    if logit_bias is not None:
        scores += tl.load(logit_bias + experts, exists, 0)
    if ROUTER.scoring == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif ROUTER.scoring == "sqrtsoftplus":
        scores = tl.sqrt(softplus(scores))
    else:
        scores = tl.sigmoid(scores)
    slots = tl.arange(0, ROUTER.slot_block)
    if given is None:
        ids, weights = _top_k(scores, bias, experts, exists, ROUTER)
    else:
        ids = tl.load(given + slots, slots < ROUTER.top_k, ROUTER.groups * ROUTER.members)
        chosen = exists[None, :, :] & (experts[None, :, :] == ids[:, None, None])
        weights = tl.sum(tl.sum(tl.where(chosen, scores[None, :, :], 0), 2), 1)
    if ROUTER.renormalize:
        weights /= tl.sum(weights) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids, slots < ROUTER.top_k, 0)
    shared_weight = 1.0
    if ROUTER.shared_gate:
        shared_weight = tl.sigmoid(sum_partials(logits + ROUTER.width - 1, True, ROUTER.width, SPLIT_K))
    ids -= ROUTER.first_local
    local = (ids >= 0) & (ids < ROUTER.num_local) & (slots < ROUTER.slots) & ~is_padding
    return tl.where(local, ids, -1), tl.where(slots < ROUTER.top_k, weights * ROUTER.scale, shared_weight)


@triton.jit(do_not_specialize=["positions", "has_positions", "num_tokens"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    token_experts: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    has_positions: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    num_tokens: tl.tensor,
    ROUTER: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """One program a token: from logits [tokens, SPLIT_K, ROUTER.width] to topk_ids and topk_weights [tokens, slots].

    Given `counts` [experts], which start at zero, each pair also joins its expert's row of queues [experts, tokens].
    Its place in the queue varies from run to run, but its result does not depend on that.
    """
    token = tl.program_id(0)
    is_padding = tl.load(positions + token, has_positions != 0, 0) < 0
    logits += token * (SPLIT_K * ROUTER.width)
    given = None if token_ids is None else token_experts + tl.maximum(tl.load(token_ids + token), 0) * ROUTER.top_k
    ids, weights = _select_experts(logits, bias, logit_bias, expert_scales, given, is_padding, ROUTER, SPLIT_K)
    if token_ids is not None and counts is not None:
        ids, weights = _merge_repeats(ids, weights)
    slots = tl.arange(0, ROUTER.slot_block)
    pairs = token * ROUTER.slots + slots
    tl.store(topk_ids + pairs, ids, slots < ROUTER.slots)
    tl.store(topk_weights + pairs, weights, slots < ROUTER.slots)
    if counts is not None:
        place = tl.atomic_add(counts + ids, 1, ids >= 0, sem="relaxed")
        tl.store(queues + ids * num_tokens + place, pairs, ids >= 0)
