from tests.language.conftest import gpt2, roberta  # noqa: F401
