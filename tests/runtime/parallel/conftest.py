import pytest
import torch

from tests.runtime.models.support import save_tiny


@pytest.fixture(autouse=True)
def _restore_torch_threads():
    """Followers that run as threads set it for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory, tokenizer):
    """SmolLM2's tokenizer, and its 9 heads over 3 KV heads. Two ranks divide nothing here evenly."""
    folder = save_tiny(
        tmp_path_factory.mktemp("tiny"),
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=1024,
        num_hidden_layers=3,
        num_attention_heads=9,
        num_key_value_heads=3,
        intermediate_size=150,
        tie_word_embeddings=True,
    )
    tokenizer.save_pretrained(folder)
    return folder
