import functools

import pytest


@functools.cache
def _pretrained(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def gpt2():
    return _pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def bert():
    return _pretrained("google-bert/bert-base-uncased")


@pytest.fixture(scope="session")
def roberta():
    return _pretrained("FacebookAI/roberta-base")


@pytest.fixture(scope="session")
def t5():
    return _pretrained("google-t5/t5-small")
