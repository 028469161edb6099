"""What each sampler should do, by sorting, in float64 NumPy. It shares no code with the samplers."""

import numpy as np
from scipy import stats


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def nucleus(logits, p, keys=None):
    keys = logits if keys is None else keys
    order = np.argsort(-keys, kind="stable")
    totals = np.cumsum(softmax(logits)[order])
    reached = np.flatnonzero((totals >= p) & (totals > 0))
    return logits if p >= 1 or not len(reached) else np.where(keys >= keys[order[reached[0]]], logits, -np.inf)


def distribution(logits, sampler, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **own):
    logits = np.array(logits, np.float64)
    if sampler == "greedy" or temperature == 0:
        return np.eye(len(logits))[np.argmax(logits)]
    if sampler == "topk":
        logits[np.argsort(-logits, kind="stable")[top_k:]] = -np.inf
    elif sampler == "nucleus":
        logits = nucleus(logits, top_p)
    logits = logits / temperature
    if sampler == "standard":
        if 0 < top_k < len(logits):
            logits[logits < np.sort(logits)[-top_k]] = -np.inf
        logits = nucleus(logits, top_p)
        logits[softmax(logits) < min_p * softmax(logits).max()] = -np.inf
    elif sampler == "typical":
        logits = nucleus(logits, own["typical_p"], -np.abs(surprise(logits) - stats.entropy(softmax(logits))))
    elif sampler == "top_n_sigma":
        logits[logits < logits.max() - own["n_sigma"] * logits[np.isfinite(logits)].std()] = -np.inf
    elif sampler == "mirostat":
        bits = surprise(logits) / np.log(2)
        logits[bits > max(own.get("limit", 2 * own["tau"]), bits.min())] = -np.inf
    return softmax(logits)


def surprise(logits):
    with np.errstate(divide="ignore"):
        return -np.log(softmax(logits))


def chi_square(tokens, probabilities):
    """The p-value of the draws. Rare tokens are pooled, and one that should never be drawn gives 0."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return 0.0
    observed, expected = [0], [0.0]
    for token in np.argsort(-probabilities):
        if expected[-1] >= 10:
            observed.append(0)
            expected.append(0.0)
        observed[-1] += counts[token]
        expected[-1] += probabilities[token] * len(tokens)
    if expected[-1] < 10:
        observed[-2:], expected[-2:] = [sum(observed[-2:])], [sum(expected[-2:])]
    return stats.chisquare(observed, expected).pvalue if len(observed) > 1 else 1.0
