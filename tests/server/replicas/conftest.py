import pytest

from tests.runtime.models.support import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("replicas")
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, vocab_size=len(tokenizer), max_position_embeddings=65536)
