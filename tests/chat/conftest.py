from tests.language.conftest import gpt2  # noqa: F401
