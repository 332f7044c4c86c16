"""Make a model with random weights say a given text."""


def forcing(tokenizer, text):
    """Parameters under which the model can only write this text's tokens, which must be distinct, in order."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert len(set(tokens)) == len(tokens)
    biases = {token: 100 * 0.7**index for index, token in enumerate(tokens)}
    return dict(
        temperature=0, max_tokens=len(tokens), allowed_token_ids=tokens, logit_bias=biases, repetition_penalty=1e6
    )
