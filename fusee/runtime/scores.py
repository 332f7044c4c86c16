"""Log-probabilities, for the steps in which a request asks for them."""

import torch


def score(tokens: torch.Tensor, logits: torch.Tensor, top: int, normalize: bool) -> tuple[torch.Tensor, ...]:
    """Token ids and their values [samples, 1 + top], the sampled one first; and its rank [samples]."""
    values = logits.log_softmax(-1) if normalize else logits
    sampled = tokens.clamp(min=0).long()[:, None]
    ids = torch.cat((sampled, values.topk(top).indices), -1)
    chosen = values.gather(-1, ids)
    return ids, chosen, 1 + (values > chosen[:, :1]).sum(-1, dtype=torch.int32)
